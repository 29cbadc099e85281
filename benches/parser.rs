//! The text parser, in time per key.

use std::hint::black_box;

use arrayvec::ArrayVec;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use lookaside::protocol::{ItemLimit, Parser, Protocols};

const KEYS: usize = 24;

fn parse(criterion: &mut Criterion) {
    let each = |request: fn(usize) -> String| (0..KEYS).map(request).collect::<String>();
    let inputs = [
        ("gets", each(|key| format!("get {key:020}\r\n"))),
        ("multiget", format!("get{}\r\n", each(|key| format!(" {key:020}")))),
        ("meta gets", each(|key| format!("mg {key:020} f v\r\n"))),
        ("sets", each(|key| format!("set {key:020} 0 0 32\r\n{key:032}\r\n"))),
    ];
    let mut group = criterion.benchmark_group("parser");
    group.throughput(Throughput::Elements(KEYS as u64));
    for (name, input) in inputs {
        let mut parser = Parser::new(Protocols::Any, ItemLimit { bytes: 1 << 20 });
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                let mut window = ArrayVec::<_, { 2 * KEYS }>::new();
                parser.fill(&mut window, &mut black_box(input.as_bytes()));
                black_box(&window);
            });
        });
    }
}

criterion_group!(benches, parse);
criterion_main!(benches);
