//! The journal: the deletes of visible commits, in order, in a bounded series of files. An offset
//! counts the bytes since the first record ever written.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::base::directory::create_private;
use crate::invalidation::keys::TIME;
use crate::protocol::Record;

/// The magic, and version 1.
const HEADER: &[u8; 16] = b"lookajournal\x01\0\0\0";
const SEGMENTS: u64 = 16;
const READ_BYTES: u64 = 128 << 10;

/// One file of the journal, with the offsets that it covers. A clone can be read without a lock.
#[derive(Clone)]
pub struct Segment {
    pub start: u64,
    pub end: u64,
    file: Arc<File>,
}

/// The segments in a state directory, oldest first.
pub struct Journal {
    directory: PathBuf,
    max_bytes: u64,
    segments: VecDeque<Segment>,
    pub end: u64,
    stamped_at: u32,
}

impl Journal {
    /// Records past `end` never reached a checkpoint, and will be read from the database again.
    pub fn open(directory: &Path, end: u64, max_bytes: u64) -> io::Result<Self> {
        let mut journal = Self {
            directory: directory.into(),
            max_bytes,
            segments: VecDeque::new(),
            end,
            stamped_at: 0,
        };
        for start in starts(directory)? {
            if start >= end {
                fs::remove_file(path(directory, start))?;
                continue;
            }
            let file = File::options().read(true).write(true).open(path(directory, start))?;
            journal.segments.back_mut().into_iter().for_each(|earlier| earlier.end = start);
            journal.segments.push_back(Segment { start, end, file: Arc::new(file) });
        }
        Ok(journal)
    }

    /// The time of the oldest record, if older ones have been dropped. It changes no file.
    pub fn oldest_time(directory: &Path) -> io::Result<Option<u32>> {
        let Some(&start) = starts(directory)?.first().filter(|&&start| start > 0) else {
            return Ok(None);
        };
        let file = Arc::new(File::open(path(directory, start))?);
        Segment { start, end: u64::MAX, file }.first_time().map(Some)
    }

    pub fn exists(directory: &Path) -> io::Result<bool> {
        Ok(!starts(directory)?.is_empty())
    }

    pub fn start(&self) -> u64 {
        self.segments.front().map_or(self.end, |segment| segment.start)
    }

    /// On a full disk the oldest segments go before their time, or no delete would pass again.
    pub fn append(&mut self, records: &[u8], unix_time: u32) -> io::Result<()> {
        let is_full = |error: &io::Error| {
            matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
        };
        loop {
            match self.write(records, unix_time) {
                Err(error) if is_full(&error) && self.segments.len() > 1 => self.drop_oldest()?,
                outcome => return outcome,
            }
        }
    }

    fn write(&mut self, records: &[u8], unix_time: u32) -> io::Result<()> {
        let is_new = self
            .segments
            .back()
            .is_none_or(|last| last.end - last.start >= self.max_bytes / SEGMENTS);
        let mut bytes = Vec::with_capacity(records.len() + 16);
        if is_new || self.stamped_at != unix_time {
            Record { kind: TIME, number: unix_time, bytes: &[] }.write(&mut bytes);
        }
        bytes.extend_from_slice(records);
        let mut last = match self.segments.back() {
            Some(last) if !is_new => last.clone(),
            _ => self.create_segment()?,
        };
        last.file.write_all_at(&bytes, last.file_offset(last.end))?;
        last.end += bytes.len() as u64;
        (self.end, self.stamped_at) = (last.end, unix_time);
        self.segments.pop_back_if(|_| !is_new);
        self.segments.push_back(last);
        Ok(())
    }

    /// The end of the oldest segment, if the journal is over its size and that segment has to go.
    pub fn excess(&self) -> Option<u64> {
        self.segments
            .get(1)
            .map(|second| second.start)
            .filter(|_| self.end - self.start() > self.max_bytes)
    }

    pub fn drop_oldest(&mut self) -> io::Result<()> {
        self.segments
            .pop_front()
            .map_or(Ok(()), |oldest| fs::remove_file(path(&self.directory, oldest.start)))
    }

    /// The segments that have any record from `offset` on.
    pub fn segments_from(&self, offset: u64) -> impl Iterator<Item = &Segment> {
        self.segments.iter().filter(move |segment| segment.end > offset)
    }

    /// The offset of the first record from that time on.
    pub fn find(&self, unix_time: u32) -> io::Result<u64> {
        let is_earlier =
            |segment: &&Segment| segment.first_time().is_ok_and(|time| time < unix_time);
        let Some(segment) = self.segments.iter().take_while(is_earlier).last() else {
            return Ok(self.start());
        };
        let mut offset = segment.start;
        while offset < segment.end {
            let mut found = None;
            let next = segment.read(offset, |at, record| {
                if record.kind == TIME && record.number >= unix_time {
                    found.get_or_insert(at);
                }
                Ok(())
            })?;
            match found {
                Some(at) => return Ok(at),
                None => offset = next,
            }
        }
        Ok(offset)
    }

    fn create_segment(&self) -> io::Result<Segment> {
        let file = create_private(&path(&self.directory, self.end))?;
        file.write_all_at(HEADER, 0)?;
        Ok(Segment { start: self.end, end: self.end, file: Arc::new(file) })
    }
}

impl Segment {
    /// Visits a bounded run of records, each with its offset. Returns the offset after them.
    pub fn read(
        &self,
        from: u64,
        mut visit: impl FnMut(u64, Record) -> io::Result<()>,
    ) -> io::Result<u64> {
        let mut bytes = vec![0; READ_BYTES.min(self.end - from) as usize];
        let count = self.file.read_at(&mut bytes, self.file_offset(from))?;
        let (mut rest, mut offset) = (&bytes[..count], from);
        while let Some(record) = Record::read(&mut rest)? {
            visit(offset, record)?;
            offset = from + (count - rest.len()) as u64;
        }
        if offset > from { Ok(offset) } else { Err(io::Error::other("a file is cut short")) }
    }

    /// The part of the segment before `offset`, at which a record must begin.
    pub fn up_to(&self, offset: u64) -> Self {
        Self { end: self.end.min(offset), ..self.clone() }
    }

    pub fn sync(&self) -> io::Result<()> {
        self.file.sync_data()
    }

    fn first_time(&self) -> io::Result<u32> {
        let mut first = None;
        self.read(self.start, |_, record| {
            first.get_or_insert(record.number);
            Ok(())
        })?;
        Ok(first.unwrap_or_default())
    }

    fn file_offset(&self, offset: u64) -> u64 {
        HEADER.len() as u64 + (offset - self.start)
    }
}

fn path(directory: &Path, start: u64) -> PathBuf {
    directory.join(format!("{start:020}.journal"))
}

/// The offsets at which the directory's segments start, in order.
fn starts(directory: &Path) -> io::Result<Vec<u64>> {
    let mut starts = Vec::new();
    for entry in fs::read_dir(directory)? {
        let found = entry?.path();
        let start = found.file_stem().and_then(|stem| stem.to_str()?.parse().ok());
        starts.extend(start.filter(|&start| found == path(directory, start)));
    }
    starts.sort_unstable();
    Ok(starts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_disk_costs_the_oldest_segments() {
        let directory = tempfile::tempdir().unwrap();
        let mut journal = Journal::open(directory.path(), 0, SEGMENTS).unwrap();
        (0..3).for_each(|_| journal.append(&[], 1).unwrap());
        std::os::unix::fs::symlink("/dev/full", path(directory.path(), journal.end)).unwrap();
        assert!(journal.append(&[], 1).is_err());
        assert_eq!(journal.segments.len(), 1);
    }

    #[test]
    fn a_stray_file_does_not_keep_it_from_opening() {
        let directory = tempfile::tempdir().unwrap();
        for file in [directory.path().join("5.journal"), path(directory.path(), u64::MAX)] {
            fs::write(file, HEADER).unwrap();
        }
        assert!(Journal::oldest_time(directory.path()).is_err());
        assert_eq!(Journal::open(directory.path(), 9, SEGMENTS).unwrap().start(), 9);
    }
}
