#![no_main]

use std::net::{IpAddr, SocketAddr};

use lookaside::io::Endpoint;
use lookaside::io::xdp::frame::{Frame, guess_payload};

const ROOM_BYTES: usize = 2048;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    check(input);

    // Few random frames get past the checksums, so the input also makes a sound one and damages that.
    let Some((&[family, at, flipped, cut], payload)) = input.split_first_chunk() else { return };
    let endpoint = |host: u8| {
        let ip = if family % 2 == 0 { IpAddr::from([host; 4]) } else { IpAddr::from([host; 16]) };
        Endpoint { mac: [2, 0, 0, 0, 0, host], address: SocketAddr::new(ip, host.into()) }
    };
    let frame = Frame { source: endpoint(10), destination: endpoint(11), payload };
    let mut bytes = [0; ROOM_BYTES];
    let Some(length) = frame.write(&mut bytes) else { return };
    assert_eq!(Frame::parse(&bytes[..length]), Some(frame));
    assert_eq!(Frame::parse(&bytes), Some(frame), "padding is not payload");
    assert_eq!(Frame::parse(&bytes[..length.saturating_sub(usize::from(cut) + 1)]), None);
    bytes[usize::from(at)] ^= flipped;
    check(&bytes[..length]);
});

/// A frame that is accepted says the same when it is written again.
fn check(bytes: &[u8]) {
    let (guess, Some(frame)) = (guess_payload(bytes), Frame::parse(bytes)) else { return };
    assert!(guess.unwrap().starts_with(frame.payload));
    let mut again = vec![0; bytes.len()];
    let length = frame.write(&mut again).unwrap();
    assert_eq!(Frame::parse(&again[..length]), Some(frame));
}
