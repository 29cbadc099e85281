//! The contract of `driver.rs`, held against each driver.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::PrivatePkcs8KeyDer;
use rustls::{ClientConnection, RootCertStore, ServerConfig, ServerConnection, StreamOwned};
use socket2::Socket;

use super::driver::{DATAGRAM_BYTES, Driver, DriverSizes, Event, Ingress, StreamId};
use super::epoll::Epoll;
use super::ring::Ring;
use super::simulated::Network;
use super::tls::TlsDriver;
use super::waker::Waker;
use crate::base::output::{Output, Segment};
use crate::base::transfer::{BLOCK_BYTES, BlockBuffer, Direction, Transfer};

const SIZES: DriverSizes = DriverSizes::FULL;
const TIMEOUT: Duration = Duration::from_secs(60);
/// More than the kernel's buffers hold, so that a send of it stays under way until the peer reads.
const LARGE_BYTES: usize = 24 << 20;
/// What may still arrive after a pause: all of a ring's buffers, and a little more.
const MAX_LATE_BYTES: usize = 2 << 20;

trait Remote: Read + Write {}

impl<T: Read + Write> Remote for T {}

/// A driver with one accepted stream, and all that either end has received.
struct Rig {
    driver: Box<dyn Driver>,
    network: Option<Network>,
    stream: StreamId,
    peer: Option<Box<dyn Remote>>,
    is_peer_reading: bool,
    peer_input: Vec<u8>,
    is_peer_told_of_close: bool,
    seen: Seen,
}

#[derive(Default)]
struct Seen {
    accepted: Option<Socket>,
    input: Vec<u8>,
    ends: usize,
    /// Whether each was delivered.
    sends: Vec<bool>,
    datagrams: Vec<(SocketAddr, Vec<u8>)>,
    sent_datagrams: usize,
    /// With whether each has succeeded.
    transfers: Vec<(Transfer, bool)>,
}

fn pattern(bytes: usize) -> Vec<u8> {
    let mut pattern = Vec::from_iter(0..251).repeat(bytes.div_ceil(251));
    pattern.truncate(bytes);
    pattern
}

fn tls_pair() -> (ServerConnection, ClientConnection) {
    let made = rcgen::generate_simple_self_signed(["cache".to_owned()]).unwrap();
    let (chain, mut roots) = (vec![made.cert.der().clone()], RootCertStore::empty());
    roots.add_parsable_certificates(chain.clone());
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der()).into();
    let server = ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(chain, key);
    let client =
        crate::net::tls::builder().unwrap().with_root_certificates(roots).with_no_client_auth();
    (
        ServerConnection::new(Arc::new(server.unwrap())).unwrap(),
        ClientConnection::new(Arc::new(client), "cache".try_into().unwrap()).unwrap(),
    )
}

impl Rig {
    fn io_uring() -> Self {
        Self::over_tcp(Box::new(Ring::new(Waker::new().unwrap(), SIZES).unwrap()), false)
    }

    fn io_uring_before_6_15() -> Self {
        crate::base::sabotage::list_on_this_thread("noiowait,eventfdprobe");
        Self::io_uring()
    }

    fn epoll() -> Self {
        Self::over_tcp(Box::new(Epoll::new(Waker::new().unwrap(), SIZES).unwrap()), false)
    }

    fn tls() -> Self {
        let below = Box::new(Ring::new(Waker::new().unwrap(), SIZES).unwrap());
        Self::over_tcp(Box::new(TlsDriver::over(below, SIZES)), true)
    }

    fn simulated() -> Self {
        let network = Network::new(1);
        let rig = Self::accept(
            Box::new(network.driver()),
            Network::handle(),
            Box::new(network.connect()),
            None,
        );
        Self { network: Some(network), ..rig }
    }

    fn over_tcp(driver: Box<dyn Driver>, uses_tls: bool) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        peer.set_nonblocking(true).unwrap();
        match uses_tls.then(tls_pair) {
            Some((server, client)) => Self::accept(
                driver,
                listener.into(),
                Box::new(StreamOwned::new(client, peer)),
                Some(server),
            ),
            None => Self::accept(driver, listener.into(), Box::new(peer), None),
        }
    }

    fn accept(
        mut driver: Box<dyn Driver>,
        listener: Socket,
        peer: Box<dyn Remote>,
        tls: Option<ServerConnection>,
    ) -> Self {
        driver.listen(listener).unwrap();
        let mut rig = Self {
            driver,
            network: None,
            stream: StreamId(0),
            peer: Some(peer),
            is_peer_reading: true,
            peer_input: Vec::new(),
            is_peer_told_of_close: false,
            seen: Seen::default(),
        };
        rig.run_until(|rig| rig.seen.accepted.is_some());
        let socket = rig.seen.accepted.take().unwrap();
        let attached = match tls {
            Some(tls) => rig.driver.attach_tls(socket, tls.into()),
            None => rig.driver.attach(socket),
        };
        rig.stream = attached.unwrap();
        // This completes any handshake.
        rig.write_all(b"hello");
        rig.run_until(|rig| rig.seen.input == b"hello");
        rig.seen.input.clear();
        rig
    }

    fn turn(&mut self) {
        let seen = &mut self.seen;
        self.driver.wait(Duration::ZERO).unwrap();
        self.driver.drain(&mut |event| match event {
            Event::Accepted(socket) => seen.accepted = Some(socket),
            Event::AcceptFailed(error) => panic!("{error}"),
            Event::Received { bytes, .. } => seen.input.extend_from_slice(bytes),
            Event::Ended { .. } | Event::TlsFailed { .. } => seen.ends += 1,
            Event::Sent { delivered, .. } => seen.sends.push(delivered),
            Event::Datagram { peer, bytes, .. } => seen.datagrams.push((peer, bytes.into())),
            Event::DatagramSent { .. } => seen.sent_datagrams += 1,
            Event::Transferred { transfer, outcome } => {
                seen.transfers.push((transfer, outcome.is_ok()))
            }
        });
        let Some(peer) = &mut self.peer else { return };
        let _ = peer.flush();
        if self.is_peer_reading {
            let outcome = peer.read_to_end(&mut self.peer_input);
            self.is_peer_told_of_close |=
                !outcome.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        }
    }

    #[track_caller]
    fn run_until(&mut self, mut is_done: impl FnMut(&mut Self) -> bool) {
        let deadline = Instant::now() + TIMEOUT;
        while !is_done(self) {
            assert!(Instant::now() < deadline, "it never happens");
            self.turn();
        }
    }

    /// The peer writes what it can, and this returns the rest.
    fn write<'a>(&mut self, bytes: &'a [u8]) -> &'a [u8] {
        &bytes[self.peer.as_mut().unwrap().write(bytes).unwrap_or(0)..]
    }

    fn write_all(&mut self, mut bytes: &[u8]) {
        self.run_until(|rig| {
            bytes = rig.write(bytes);
            bytes.is_empty()
        });
    }

    /// Returns once the peer has had a part of it, and has stopped reading.
    fn begin_large_send(&mut self) -> Vec<u8> {
        self.is_peer_reading = false;
        self.driver.send(self.stream, pattern(LARGE_BYTES).into());
        let mut first = [0];
        self.run_until(|rig| rig.peer.as_mut().unwrap().read(&mut first).is_ok());
        self.peer_input.extend(first);
        assert!(self.seen.sends.is_empty());
        pattern(LARGE_BYTES)
    }
}

macro_rules! on_each_driver {
    ($(fn $name:ident($rig:ident) $body:block)+) => {$(
        mod $name {
            use super::*;

            fn check($rig: &mut Rig) $body

            on_each_driver!(@tests io_uring io_uring_before_6_15 epoll tls simulated);
        }
    )+};
    (@tests $($driver:ident)+) => {$(
        #[test]
        fn $driver() {
            check(&mut Rig::$driver());
        }
    )+};
}

on_each_driver! {
    fn an_output_of_segments_arrives_whole_and_is_reported_once(rig) {
        let (whole, mut output) = (pattern(3 << 20), Output::default());
        output.buffer.extend(&whole[..10]);
        output.push_segment(whole[10..1 << 20].to_vec().into());
        output.push_segment(whole[1 << 20..2 << 20].to_vec().into());
        output.buffer.extend(&whole[2 << 20..]);
        rig.driver.send(rig.stream, output);
        rig.run_until(|rig| rig.peer_input.len() >= whole.len() && !rig.seen.sends.is_empty());
        assert!(rig.peer_input == whole && rig.seen.sends == [true]);
    }

    fn a_send_to_a_peer_that_does_not_read_pins_nothing(rig) {
        let whole = bytes::Bytes::from(pattern(LARGE_BYTES));
        let mut output = Output::default();
        output.insert_pinned(Segment { position: 0, bytes: whole.clone() });
        rig.driver.send(rig.stream, output);
        assert!(whole.is_unique());
        rig.run_until(|rig| rig.peer_input.len() >= whole.len() && !rig.seen.sends.is_empty());
        assert!(rig.peer_input == whole && rig.seen.sends == [true]);
    }

    fn direct_reads_keep_the_order_of_the_stream(rig) {
        let whole = pattern(8 << 20);
        let (mut rest, mut limits) = (&whole[..], [70_000, 1, 0, 0, 0, 0, 0, 300].into_iter().cycle());
        rig.run_until(|rig| {
            rest = &rest[rest.len().min(100_000) - rig.write(&rest[..rest.len().min(100_000)]).len()..];
            if let Some(max_bytes @ 1..) = limits.next() {
                assert!(rig.driver.read_into(rig.stream, &mut rig.seen.input, max_bytes) <= max_bytes);
            }
            rig.seen.input.len() >= whole.len()
        });
        assert!(rig.seen.input == whole);
        rig.peer = None;
        rig.run_until(|rig| {
            rig.driver.read_into(rig.stream, &mut rig.seen.input, 100);
            rig.seen.ends == 1
        });
    }

    fn a_paused_stream_takes_little_more_and_loses_nothing(rig) {
        let whole = pattern(LARGE_BYTES);
        let mut rest = &whole[..];
        // Each pause may catch a multishot receive between two shots.
        for _ in 0..4 {
            let before = rig.seen.input.len();
            rest = rig.write(rest);
            rig.driver.set_receiving(rig.stream, false);
            let [paused, later] = [(); 2].map(|()| {
                for _ in 0..25 {
                    rig.turn();
                    rest = rig.write(rest);
                }
                rig.seen.input.len()
            });
            assert!(paused - before <= MAX_LATE_BYTES && later == paused);
            rig.driver.set_receiving(rig.stream, true);
            rig.run_until(|rig| rig.seen.input.len() > paused);
        }
        rig.write_all(rest);
        rig.run_until(|rig| rig.seen.input.len() >= whole.len());
        assert!(rig.seen.input == whole);
    }

    fn limited_reads_leave_the_rest_unread_and_lose_nothing(rig) {
        let whole = pattern(1 << 20);
        rig.driver.limit_reads(rig.stream, Some(1000));
        (0..10).for_each(|_| rig.turn());
        let mut rest = rig.write(&whole);
        (0..20).for_each(|_| rig.turn());
        assert!(rig.seen.input.len() <= 20_000);
        rig.driver.set_receiving(rig.stream, false);
        rig.run_until(|rig| rig.driver.unread(rig.stream, 30_000).bytes >= 30_000);
        rig.driver.set_receiving(rig.stream, true);
        let mut limits = [Some(50_000), Some(1), None].into_iter().cycle();
        rig.run_until(|rig| {
            rest = rig.write(rest);
            rig.driver.limit_reads(rig.stream, limits.next().flatten());
            rig.seen.input.len() >= whole.len()
        });
        assert!(rig.seen.input == whole);
        rig.driver.limit_reads(rig.stream, Some(1000));
        (0..10).for_each(|_| rig.turn());
        rig.peer = None;
        rig.run_until(|rig| rig.seen.ends == 1);
    }

    fn undelivered_bytes_fall_as_the_peer_reads(rig) {
        rig.begin_large_send();
        let stalled = rig.driver.undelivered(rig.stream);
        assert!(stalled.bytes > LARGE_BYTES / 2 && stalled.room == 0);
        rig.is_peer_reading = true;
        rig.run_until(|rig| rig.driver.undelivered(rig.stream).bytes == 0);
    }

    fn the_end_of_input_comes_once_and_after_the_input(rig) {
        rig.write_all(b"last");
        rig.turn();
        rig.peer = None;
        rig.run_until(|rig| rig.seen.ends > 0);
        (0..10).for_each(|_| rig.turn());
        assert_eq!((&rig.seen.input[..], rig.seen.ends), (&b"last"[..], 1));
    }

    fn a_send_to_a_peer_that_has_gone_fails(rig) {
        rig.begin_large_send();
        rig.peer = None;
        rig.run_until(|rig| !rig.seen.sends.is_empty());
        assert_eq!(rig.seen.sends, [false]);
    }

    fn a_close_gives_up_a_send_and_no_event_follows(rig) {
        let whole = rig.begin_large_send();
        rig.driver.close(rig.stream);
        (0..10).for_each(|_| rig.turn());
        rig.is_peer_reading = true;
        rig.run_until(|rig| rig.is_peer_told_of_close);
        assert!(rig.peer_input.len() < whole.len() && whole.starts_with(&rig.peer_input));
        assert_eq!((rig.seen.sends.len(), rig.seen.ends), (0, 0));
    }

    fn a_detached_stream_goes_on_where_its_send_was_cut(rig) {
        let whole = [rig.begin_large_send(), b"last".into()].concat();
        rig.driver.set_accepting(false);
        rig.driver.set_receiving_datagrams(false);
        rig.driver.halt(rig.stream);
        rig.run_until(|rig| rig.driver.is_still());
        let (socket, rest) = rig.driver.detach(rig.stream, b"last".to_vec().into());
        let stream = rig.driver.attach(socket).unwrap();
        rig.driver.send(stream, rest);
        rig.is_peer_reading = true;
        rig.run_until(|rig| rig.peer_input.len() >= whole.len());
        assert!(rig.peer_input == whole);
    }

    fn a_file_is_written_and_read_and_a_short_read_fails(rig) {
        let (file, whole) = (&*Box::leak(tempfile::tempfile().unwrap().into()), pattern(2 * BLOCK_BYTES));
        let mut transfer = |direction, offset| {
            let mut buffer = BlockBuffer::with_capacity(whole.len());
            if direction == Direction::Write {
                buffer.copy_from_slice(&whole);
            }
            rig.driver.transfer(file, Transfer { id: 7, direction, file: 0, offset, buffer });
            rig.network.iter().for_each(|network| network.pass(Duration::from_secs(1)));
            rig.run_until(|rig| !rig.seen.transfers.is_empty());
            let (transfer, has_succeeded) = rig.seen.transfers.remove(0);
            has_succeeded.then(|| (transfer.id, transfer.buffer.to_vec()))
        };
        assert!(transfer(Direction::Write, 4096).is_some());
        assert!(transfer(Direction::Read, 4096) == Some((7, whole.clone())));
        assert!(transfer(Direction::Read, 8192).is_none());
    }

    fn a_long_message_leaves_as_datagrams_of_one_size(rig) {
        let [port, peer] = [(); 2].map(|()| UdpSocket::bind("127.0.0.1:0").unwrap());
        let sender = peer.local_addr().unwrap();
        match &rig.network {
            Some(network) => network.send_datagram(sender, b"ask"),
            None => drop(peer.send_to(b"ask", port.local_addr().unwrap()).unwrap()),
        }
        let port = rig.driver.attach_port(port.into()).unwrap();
        rig.run_until(|rig| !rig.seen.datagrams.is_empty());
        assert_eq!(rig.seen.datagrams, [(sender, b"ask".into())]);

        let message = pattern(2 * DATAGRAM_BYTES + 1);
        rig.driver.send_datagram(Ingress::Port(port), sender, message.clone());
        rig.run_until(|rig| rig.seen.sent_datagrams == 1);
        peer.set_read_timeout(Some(TIMEOUT)).unwrap();
        for expected in message.chunks(DATAGRAM_BYTES) {
            let mut room = [0; 2 * DATAGRAM_BYTES];
            let received = match &rig.network {
                Some(network) => network.receive_datagram().unwrap(),
                None => peer.recv(&mut room).map(|count| room[..count].into()).unwrap(),
            };
            assert_eq!(received, expected);
        }
    }
}
