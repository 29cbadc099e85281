//! The fuzz targets share this file.

use std::iter;

use arrayvec::ArrayVec;

use crate::protocol::{Command, Hit, ItemLimit, MAX_KEY_BYTES, Parser, Protocols, Reply, encode};

/// The requests in `stream` when it arrives in pieces of these sizes, over and
/// over. Each is checked for what the store relies on, and is answered.
pub fn requests(stream: &[u8], piece_sizes: &[usize]) -> Vec<String> {
    let limit = ItemLimit { bytes: 1024 };
    let mut parser = Parser::new(Protocols::Any, limit);
    let (mut found, mut start, mut end) = (Vec::new(), 0, 0);
    for size in piece_sizes.iter().cycle() {
        end = stream.len().min(end + size);
        let mut input = &stream[start..end];
        let windows = iter::repeat_with(|| {
            let mut window = ArrayVec::<_, 5>::new();
            parser.fill(&mut window, &mut input);
            window
        });
        for mut request in windows.take_while(|window| !window.is_empty()).flatten() {
            let mut room = [0; MAX_KEY_BYTES];
            if request.has_encoded_key() {
                request = request.decoded(&mut room);
                assert!(!request.key.is_empty());
            }
            assert!(
                request.key.len() <= MAX_KEY_BYTES && request.value.len() < limit.bytes as usize
            );
            assert!(!request.key.is_empty() || !request.command.is_read());
            for reply in
                [Reply::Hit(Hit::default()), Reply::Number(0, Hit::default()), Reply::NotStored]
            {
                encode(&request, &reply, &mut Vec::new());
            }
            if matches!(request.command, Command::Abandon(_)) {
                found.push("Abandon".into());
                return found;
            }
            found.push(format!("{request:?}"));
        }
        start = end - input.len();
        // A takeover may come at any cut.
        if piece_sizes.len() > 1 {
            parser = Parser::at(parser.state(), Protocols::Any, limit);
        }
        if end == stream.len() {
            break;
        }
    }
    found
}
