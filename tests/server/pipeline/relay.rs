//! A TCP relay that can fall silent, or change what a server sends.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Condvar, Mutex};
use std::thread;
use std::time::Duration;

use crate::harness::private_address;

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Mode {
    #[default]
    Open,
    Silent,
    /// Falls silent on seeing these bytes.
    SilentAt(&'static [u8]),
    /// Holds them back for longer than a silent peer is given. Other connections go on.
    SlowAt(&'static [u8]),
    /// Changes a bit of them.
    Damaging(&'static [u8]),
}

#[derive(Clone)]
pub struct Relay {
    pub address: SocketAddr,
    mode: Arc<(Mutex<Mode>, Condvar)>,
}

impl Relay {
    pub fn to(server: SocketAddr) -> Self {
        let relay = Self { address: private_address(), mode: Arc::default() };
        let (listener, own) = (TcpListener::bind(relay.address).unwrap(), relay.clone());
        thread::spawn(move || {
            for client in listener.incoming().flatten() {
                let Ok(server) = TcpStream::connect(server) else { continue };
                for (from, to) in [(&client, &server), (&server, &client)] {
                    let (own, from, to) =
                        (own.clone(), from.try_clone().unwrap(), to.try_clone().unwrap());
                    thread::spawn(move || own.pass(from, to));
                }
            }
        });
        relay
    }

    pub fn set(&self, mode: Mode) {
        *self.mode.0.lock().unwrap() = mode;
        self.mode.1.notify_all();
    }

    pub fn is_silent(&self) -> bool {
        *self.mode.0.lock().unwrap() == Mode::Silent
    }

    fn pass(&self, mut from: TcpStream, mut to: TcpStream) {
        to.set_nodelay(true).unwrap();
        let mut room = vec![0; 1 << 16];
        while let Ok(count @ 1..) = from.read(&mut room) {
            let (bytes, mut mode) = (&mut room[..count], self.mode.0.lock().unwrap());
            match *mode {
                Mode::SilentAt(part) if memchr::memmem::find(bytes, part).is_some() => {
                    *mode = Mode::Silent
                }
                Mode::Damaging(part) if let Some(place) = memchr::memmem::find(bytes, part) => {
                    bytes[place] ^= 1
                }
                Mode::SlowAt(part) if memchr::memmem::find(bytes, part).is_some() => {
                    drop(mode);
                    thread::sleep(Duration::from_secs(6));
                    mode = self.mode.0.lock().unwrap();
                }
                _ => {}
            }
            drop(self.mode.1.wait_while(mode, |mode| *mode == Mode::Silent));
            if to.write_all(bytes).is_err() {
                break;
            }
        }
        let _ = to.shutdown(Shutdown::Both);
    }
}
