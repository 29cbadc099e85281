//! A sound cache under a header that the input damages. It must be refused, or work.
#![no_main]

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;

use lookaside::base::time::{Moment, UnixTime};
use lookaside::store::{
    Attributes, Config, HEADER_BYTES, Holders, Lookup, Refusal, SavedHeader, Store,
};

const MEMORY_BYTES: usize = 512 << 10;
const START: UnixTime = UnixTime(1_800_000_000);

/// It has pages that are in use, given back and untouched.
static SOUND: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let (mut file, mut bytes) = (file_of(&vec![0; MEMORY_BYTES]), Vec::new());
    work(&Store::create_in(&file, config()).unwrap(), 60, START.into());
    file.read_to_end(&mut bytes).unwrap();
    bytes
});

// Each three bytes name a byte of the header, the bits to flip there, and how many more get the same.
libfuzzer_sys::fuzz_target!(init: assert!(open(&SOUND, false)), |input: &[u8]| {
    let (mut bytes, (damages, rest)) = (SOUND.clone(), input.as_chunks());
    for &[place, bits, more] in damages {
        let run = bytes[..HEADER_BYTES].iter_mut().skip(place.into()).take(usize::from(more % 8) + 1);
        run.for_each(|byte| *byte ^= bits);
    }
    if let [length, _] = *rest {
        bytes.truncate(length.into());
    }
    open(&bytes, !rest.is_empty());
});

fn config() -> Config {
    Config {
        memory_bytes: MEMORY_BYTES,
        shards: 2,
        max_item_bytes: 1 << 16,
        keep_deleted_seconds: 0,
        ..Config::default()
    }
}

fn file_of(bytes: &[u8]) -> File {
    let file = tempfile::tempfile_in("/dev/shm").unwrap();
    file.write_all_at(bytes, 0).unwrap();
    file
}

/// As a server does. Returns whether the contents are used.
fn open(bytes: &[u8], is_gap_long: bool) -> bool {
    let Some(saved) = SavedHeader::parse(&bytes[..HEADER_BYTES.min(bytes.len())]) else {
        return false;
    };
    let Ok(found) = saved.check(config(), bytes.len() as u64) else {
        let cold = Store::create(Config { first_cas: saved.unused_cas(), ..config() }).unwrap();
        work(&cold, 2, START.into());
        return false;
    };
    let store = Store::attach(&file_of(bytes), found).unwrap();
    let now = saved.alive_at().max(saved.boot_identity().booted_at).max(START.into());
    if is_gap_long {
        store.condemn();
    }
    store.recover(now, || true);
    work(&store, 200, now);
    true
}

/// Writes, deletes the later half, and checks that no key has a wrong value.
fn work(store: &Store, keys: usize, now: Moment) {
    let mut shards: Vec<_> = store.shard_ids().map(|id| store.claim(id).unwrap()).collect();
    let (mut reader, time) = (store.reader(), now.seconds());
    let items = || (0..keys as u8).map(|number| ([number], vec![number; 4000]));
    for (name, value) in items() {
        let key = store.key(&name);
        let shard = &mut shards[store.shard_of(key.hash).0];
        shard.lease(key, Holders::One, now);
        if let Err(Refusal::NotYet) = shard.set(key, &value, Attributes::default(), time) {
            shards.iter_mut().for_each(|shard| shard.maintain(time));
        }
    }
    for (name, value) in items() {
        let key = store.key(&name);
        if let Lookup::Found(item, _) = reader.get(key, time) {
            assert!(item.value == value);
        }
        if usize::from(name[0]) >= keys / 2 {
            shards[store.shard_of(key.hash).0].delete(key, time);
        }
    }
    shards.iter().for_each(|shard| shard.note_alive(now));
    store.usage();
}
