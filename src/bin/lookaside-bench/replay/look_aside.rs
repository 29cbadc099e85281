//! A client that reads, and stores what it misses.

use std::io::Write;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::shapes::Shapes;
use crate::control::Control;
use crate::data::{Data, ID_BYTES, Id};

/// Keys in a multiget. One that it names twice misses once, as it would one by one.
pub const BATCH: usize = 100;
const FLUSH_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub enum Access {
    Read(u32),
    /// A read whose miss is not filled.
    ReadOnly(u32),
    Write(u32),
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Misses {
    pub reads: u64,
    pub misses: u64,
    pub writes: u64,
}

impl Misses {
    pub fn percent(self) -> f64 {
        100.0 * self.misses as f64 / self.reads.max(1) as f64
    }
}

pub struct LookAside {
    pub control: Control,
    pub shapes: Shapes,
    /// Lifetimes are divided by this.
    pub speed_up: u32,
    pub counts: Misses,
    /// The load generator's keys and values, to use instead. Their sizes must be those of `shapes`.
    pub data: Option<Data>,
    /// Sets ask for no reply, and leave with the next get.
    unsent: Vec<u8>,
}

impl LookAside {
    pub fn connect(server: &str, shapes: Shapes) -> Result<Self> {
        let control = Control::connect(server)?;
        let counts = Misses::default();
        Ok(Self { control, shapes, speed_up: 1, counts, data: None, unsent: Vec::new() })
    }

    /// Returns once the server has applied it all.
    pub fn run(&mut self, accesses: impl Iterator<Item = Access>) -> Result<()> {
        let mut reads = Vec::new();
        for access in accesses {
            match access {
                Access::Read(number) => reads.push((number, true)),
                Access::ReadOnly(number) => reads.push((number, false)),
                Access::Write(number) => {
                    self.counts.writes += 1;
                    self.set(number)?;
                }
            }
            if reads.len() == BATCH {
                self.read(&mut reads)?;
            }
        }
        if !reads.is_empty() {
            self.read(&mut reads)?;
        }
        self.unsent.extend(b"version\r\n");
        self.flush()?;
        self.control.line().map(drop)
    }

    /// Each read is a key's number, and whether to fill a miss.
    fn read(&mut self, reads: &mut Vec<(u32, bool)>) -> Result<()> {
        self.counts.reads += reads.len() as u64;
        self.unsent.extend(b"get");
        for &(number, _) in reads.iter() {
            self.unsent.push(b' ');
            self.write_key(number);
        }
        self.unsent.extend(b"\r\n");
        self.flush()?;
        let (mut asked, mut missing) = (reads.drain(..), Vec::new());
        while let Some((key, value)) = self.control.hit()? {
            // Hits come in the order asked.
            let number = loop {
                let read @ (number, _) =
                    asked.next().context("the server sent a key that was not asked for")?;
                if key.ends_with(&Id::new(number).0) {
                    break number;
                }
                missing.push(read);
            };
            ensure!(value == self.value(number), "the server sent a wrong value");
        }
        missing.extend(asked);
        for (index, read @ &(number, fills)) in missing.iter().enumerate() {
            if !missing[..index].contains(read) {
                self.counts.misses += 1;
                if fills {
                    self.set(number)?;
                }
            }
        }
        Ok(())
    }

    fn set(&mut self, number: u32) -> Result<()> {
        let shape = self.shapes.of(number);
        self.unsent.extend(b"set ");
        self.write_key(number);
        write!(
            self.unsent,
            " 0 {} {} noreply\r\n",
            shape.ttl_seconds.div_ceil(self.speed_up),
            shape.value_bytes
        )?;
        self.unsent.extend(self.value(number));
        self.unsent.extend(b"\r\n");
        if self.unsent.len() > FLUSH_BYTES { self.flush() } else { Ok(()) }
    }

    fn value(&self, number: u32) -> Vec<u8> {
        if let Some(data) = &self.data {
            return data.value(&Id::new(number)).concat();
        }
        let bytes = self.shapes.of(number).value_bytes;
        let mut value = Id::new(number).0.repeat(bytes.div_ceil(ID_BYTES));
        value.truncate(bytes);
        value
    }

    fn write_key(&mut self, number: u32) {
        if let Some(data) = &self.data {
            return data.write_key(Id::new(number), &mut self.unsent);
        }
        let padding = self.shapes.of(number).key_bytes - ID_BYTES;
        self.unsent.resize(self.unsent.len() + padding, self.shapes.key_letter());
        self.unsent.extend(Id::new(number).0);
    }

    fn flush(&mut self) -> Result<()> {
        self.control.send(&self.unsent)?;
        self.unsent.clear();
        Ok(())
    }
}
