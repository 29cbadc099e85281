//! Clients that compare bytes. In their texts, `|` stands for CRLF.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::os::unix::net::UnixStream;
use std::path::Path;

use socket2::Socket;

use super::PATIENCE;

fn wire(text: &str) -> Vec<u8> {
    text.replace('|', "\r\n").into()
}

fn readable(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).replace("\r\n", "|")
}

pub struct Client(BufReader<Socket>);

impl Client {
    pub fn tcp(address: SocketAddr) -> Self {
        let stream = TcpStream::connect(address).unwrap();
        stream.set_nodelay(true).unwrap();
        Self::new(stream.into())
    }

    pub fn unix(path: &Path) -> Self {
        Self::new(UnixStream::connect(path).unwrap().into())
    }

    fn new(socket: Socket) -> Self {
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        socket.set_write_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(socket))
    }

    pub fn socket(&self) -> &Socket {
        self.0.get_ref()
    }

    pub fn send(&mut self, text: &str) {
        self.send_bytes(&wire(text));
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.socket().write_all(bytes).unwrap();
    }

    #[track_caller]
    pub fn read_bytes(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Without its end.
    #[track_caller]
    pub fn line(&mut self) -> String {
        let mut line = Vec::new();
        assert!(self.0.read_until(b'\n', &mut line).unwrap() > 0, "the server has closed");
        readable(&line).trim_end_matches(['|', '\n']).into()
    }

    #[track_caller]
    pub fn expect(&mut self, reply: &str) {
        for expected in reply.split_terminator('|') {
            assert_eq!(self.line(), expected);
        }
    }

    #[track_caller]
    pub fn check(&mut self, request: &str, reply: &str) {
        self.send(request);
        self.expect(reply);
    }

    #[track_caller]
    pub fn ask(&mut self, request: &str) -> String {
        self.send(request);
        self.line()
    }

    /// All that comes before the server closes.
    #[track_caller]
    pub fn rest(&mut self) -> String {
        let mut bytes = Vec::new();
        if let Err(error) = self.0.read_to_end(&mut bytes) {
            assert_eq!(error.kind(), ErrorKind::ConnectionReset);
        }
        readable(&bytes)
    }

    #[track_caller]
    pub fn set(&mut self, key: &str, value: &str) {
        self.check(&format!("set {key} 0 0 {}|{value}|", value.len()), "STORED|");
    }

    #[track_caller]
    pub fn get(&mut self, key: &str) -> Option<String> {
        let value = (self.ask(&format!("get {key}|")) != "END").then(|| self.line());
        value.inspect(|_| self.expect("END|"))
    }

    #[track_caller]
    pub fn stats(&mut self, group: &str) -> BTreeMap<String, String> {
        self.send(&format!("stats {group}|"));
        let lines = std::iter::repeat_with(|| self.line()).take_while(|line| line != "END");
        let field = |line: String| {
            let (name, value) = line.strip_prefix("STAT ").unwrap().split_once(' ').unwrap();
            (name.to_owned(), value.to_owned())
        };
        lines.map(field).collect()
    }

    #[track_caller]
    pub fn stat(&mut self, name: &str) -> u64 {
        self.stats("")[name].parse().unwrap()
    }
}

pub struct UdpClient {
    pub socket: UdpSocket,
    request_id: u16,
}

impl UdpClient {
    pub fn new(address: SocketAddr) -> Self {
        Self::between(address.ip(), address)
    }

    pub fn between(own: IpAddr, address: SocketAddr) -> Self {
        let socket = UdpSocket::bind((own, 0)).unwrap();
        socket.connect(address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        Self { socket, request_id: 0 }
    }

    pub fn send(&mut self, text: &str) {
        self.send_bytes(&wire(text));
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.request_id = self.request_id.wrapping_add(1);
        let header = [self.request_id, 0, 1, 0].map(u16::to_be_bytes);
        self.socket.send(&[header.as_flattened(), bytes].concat()).unwrap();
    }

    /// The reply to the last request, whose framing it checks.
    #[track_caller]
    pub fn message(&mut self) -> Vec<u8> {
        let (mut message, mut total) = (Vec::new(), None);
        for sequence in 0.. {
            let mut datagram = [0; 2000];
            let bytes = self.socket.recv(&mut datagram).unwrap();
            let field = |at: usize| u16::from_be_bytes([datagram[2 * at], datagram[2 * at + 1]]);
            let total = *total.get_or_insert(field(2));
            assert_eq!([0, 1, 2, 3].map(field), [self.request_id, sequence, total, 0]);
            assert!(bytes <= 1400);
            message.extend(&datagram[8..bytes]);
            if sequence + 1 == total {
                break;
            }
        }
        message
    }

    #[track_caller]
    pub fn ask(&mut self, request: &str) -> String {
        self.send(request);
        readable(&self.message())
    }
}
