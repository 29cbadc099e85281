#![no_main]

use lookaside::protocol::login::{Login, Step, answer, next_step};
use lookaside::protocol::{Form, Protocols};

/// A line, a token and its end, or a SASL packet.
const MAX_HELD_BYTES: usize = 3100;

libfuzzer_sys::fuzz_target!(init: lookaside_fuzz::sow(seeds()), |input: &[u8]| {
    let [choice, size, ref stream @ ..] = *input else { return };
    let protocols = [Protocols::Any, Protocols::Text, Protocols::Binary][usize::from(choice % 3)];
    let whole = steps(stream, stream.len(), protocols);
    assert_eq!(steps(stream, usize::from(size) + 1, protocols), whole);
});

fn seeds() -> [Vec<u8>; 3] {
    let sasl = [&b"\x80\x21\0\x05\0\0\0\0\0\0\0\x09"[..], &[0; 12], b"PLAIN\0a\0b"].concat();
    let token = |bytes| Login::new(b"a", &vec![b'b'; bytes]).unwrap().request();
    [sasl, token(1), token(1023)].map(|login| [&[0, 0], &login[..]].concat())
}

/// When the stream arrives in pieces of this size.
fn steps(stream: &[u8], size: usize, protocols: Protocols) -> Vec<(Step<'_>, Form)> {
    let (mut found, mut start, mut end) = (Vec::new(), 0, 0);
    while end < stream.len() {
        end = stream.len().min(end + size);
        let mut input = &stream[start..end];
        while let Some((step, form)) = next_step(&mut input, protocols) {
            let outcome = match step {
                Step::Refused(failure) | Step::Over(Some(failure)) => Err(failure),
                _ => Ok(()),
            };
            answer(form, outcome, &mut Vec::new());
            found.push((step, form));
            if let [.., (Step::Over(_), _)] = found[..] {
                return found;
            }
        }
        assert!(input.len() <= MAX_HELD_BYTES);
        start = end - input.len();
    }
    found
}
