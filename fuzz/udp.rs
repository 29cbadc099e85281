#![no_main]

use lookaside::protocol::udp::{Header, datagrams};

libfuzzer_sys::fuzz_target!(|datagram: &[u8]| {
    let Some((request, payload)) = Header::split(datagram) else { return };
    lookaside_fuzz::check_stream(b"", payload);

    let mut joined = Vec::new();
    for (header, piece) in datagrams(request.request_id, payload) {
        let mut bytes = Vec::new();
        header.write(&mut bytes);
        bytes.extend(piece);
        assert_eq!(Header::split(&bytes), Some((header, piece)));
        joined.extend_from_slice(piece);
    }
    assert_eq!(joined, payload);
});
