//! The lock-free protocols under every interleaving and reordering that loom
//! models. The files checked are the ones that ship, built with loom's atomics.

use loom::sync::atomic;

#[path = "../src/server/mailbox/doorbell.rs"]
mod doorbell;
#[expect(dead_code, reason = "only what can race is used")]
#[path = "../src/store/consistency/lease/line.rs"]
mod line;
#[path = "../src/store/index/pin.rs"]
mod pin;
#[path = "../src/store/index/seqlock.rs"]
mod seqlock;

use loom::cell::UnsafeCell;
use loom::sync::Arc;
use loom::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use loom::sync::atomic::{AtomicBool, AtomicU64};
use loom::thread;

use doorbell::Doorbell;
use line::{Claim, LeaseEntry, LeaseLine, Status};
use pin::PinCount;
use seqlock::{SeqLock, adopt_unlinked_memory};

/// A bucket of one slot, which links to an item of two words or to nothing.
struct Bucket {
    head: AtomicU64,
    linked: AtomicBool,
    item: [AtomicU64; 2],
}

impl Bucket {
    fn holding(word: u64) -> Arc<Self> {
        let item = [AtomicU64::new(word), AtomicU64::new(word)];
        Arc::new(Self { head: AtomicU64::new(0), linked: AtomicBool::new(true), item })
    }

    fn read(&self) -> Option<[u64; 2]> {
        let version = SeqLock(&self.head).begin_read()?;
        let copy = || self.item.each_ref().map(|word| word.load(Relaxed));
        let item = self.linked.load(Relaxed).then(copy);
        item.filter(|_| SeqLock(&self.head).validate(version))
    }

    fn fill(&self, value: u64) {
        self.item.iter().for_each(|word| word.store(value, Relaxed));
    }

    fn unlink(&self) {
        SeqLock(&self.head).write(|| self.linked.store(false, Relaxed));
    }
}

fn spawn<T: 'static, R: 'static>(shared: &Arc<T>, run: fn(&T) -> R) -> thread::JoinHandle<R> {
    let shared = Arc::clone(shared);
    thread::spawn(move || run(&shared))
}

#[test]
fn an_item_changed_in_place_is_never_torn() {
    loom::model(|| {
        let bucket = Bucket::holding(1);
        let writer = spawn(&bucket, |bucket| SeqLock(&bucket.head).write(|| bucket.fill(2)));
        assert!(matches!(bucket.read(), None | Some([1, 1] | [2, 2])));
        writer.join().unwrap();
        assert_eq!(bucket.read(), Some([2, 2]));
    });
}

#[test]
fn a_chunk_that_its_owner_reuses_is_never_served() {
    loom::model(|| {
        let bucket = Bucket::holding(1);
        let writer = spawn(&bucket, |bucket| {
            bucket.unlink();
            bucket.fill(9);
        });
        assert!(matches!(bucket.read(), None | Some([1, 1])));
        writer.join().unwrap();
    });
}

#[test]
fn a_page_that_another_shard_reuses_is_never_served() {
    loom::model(|| {
        let shared = Arc::new((Bucket::holding(1), AtomicBool::new(false)));
        let owner = spawn(&shared, |(bucket, in_pool)| {
            bucket.unlink();
            in_pool.store(true, Release);
        });
        let other_shard = spawn(&shared, |(bucket, in_pool)| {
            if in_pool.load(Acquire) {
                adopt_unlinked_memory();
                bucket.fill(9);
            }
        });
        assert!(matches!(shared.0.read(), None | Some([1, 1])));
        owner.join().unwrap();
        other_shard.join().unwrap();
    });
}

#[test]
fn a_pinned_page_is_never_written_while_it_is_read() {
    loom::model(|| {
        // Loom fails any access to the page that is not ordered with the other.
        let shared = Arc::new((Bucket::holding(1), PinCount::default(), UnsafeCell::new(())));
        let owner = spawn(&shared, |(bucket, pins, page)| {
            bucket.unlink();
            // The second look is that of a later step of maintenance.
            if !pins.is_pinned() || !pins.is_pinned() {
                page.with_mut(drop);
            }
        });
        let (bucket, pins, page) = &*shared;
        let seqlock = SeqLock(&bucket.head);
        if let Some(version) = seqlock.begin_read().filter(|_| bucket.linked.load(Relaxed))
            && let Some(_pin) = pins.pin(|| seqlock.validate(version))
        {
            page.with(drop);
        }
        owner.join().unwrap();
        assert!(!pins.is_pinned());
    });
}

#[test]
fn a_core_never_sleeps_on_mail_and_is_rung_at_most_once() {
    loom::model(|| {
        let shared = Arc::new((Doorbell::default(), AtomicBool::new(false)));
        let post = |(doorbell, mail): &(Doorbell, AtomicBool)| {
            mail.store(true, Relaxed);
            doorbell.must_ring()
        };
        let senders = [spawn(&shared, post), spawn(&shared, post)];
        let sleeps = shared.0.may_sleep(|| shared.1.load(Relaxed));
        let rings: usize = senders.map(|sender| usize::from(sender.join().unwrap())).iter().sum();
        assert!(rings == 1 || (rings == 0 && !sleeps), "{rings} rings");

        shared.0.awake();
        assert!(!shared.0.must_ring());
    });
}

/// A line of the lease table, beside the bucket of the key named 1.
struct Leases<const SLOTS: usize> {
    slots: [AtomicU64; SLOTS],
    in_use: AtomicU64,
    key_is_present: AtomicBool,
}

impl<const SLOTS: usize> Leases<SLOTS> {
    fn new() -> Arc<Self> {
        let slots = std::array::from_fn(|_| AtomicU64::new(0));
        Arc::new(Self { slots, in_use: AtomicU64::new(0), key_is_present: AtomicBool::new(false) })
    }

    fn line(&self) -> LeaseLine<'_, SLOTS> {
        LeaseLine { slots: &self.slots, in_use: &self.in_use }
    }

    fn claim(&self, name: u64, stamp: u64) -> Claim {
        let is_open = |entry: LeaseEntry| entry.status() == Status::Open;
        let is_rival = |entry: LeaseEntry| is_open(entry) && entry.name() == name;
        self.line().claim(|| LeaseEntry::new(name, stamp), is_rival, is_open)
    }

    fn open(&self, name: u64) -> usize {
        self.line()
            .entries()
            .iter()
            .filter(|entry| entry.is_valid() && entry.name() == name)
            .count()
    }
}

fn bounded_model(preemptions: usize, check: impl Fn() + Send + Sync + 'static) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(preemptions);
    model.check(check);
}

#[test]
fn of_two_cores_that_miss_at_once_exactly_one_gets_the_lease() {
    bounded_model(2, || {
        let leases = Leases::<2>::new();
        // Another key's lease ends meanwhile, so the two may see different slots free.
        leases.claim(2, 1);
        let owner = spawn(&leases, |leases| leases.line().void(|entry| entry.name() == 2));
        let rival = spawn(&leases, |leases| leases.claim(1, 2));
        let claims = [leases.claim(1, 3), rival.join().unwrap()];
        owner.join().unwrap();
        assert_eq!(claims.iter().filter(|claim| matches!(claim, Claim::Won(_))).count(), 1);
        assert_eq!(leases.open(1), 1);
    });
}

#[test]
fn a_lease_that_races_a_write_is_voided_or_sees_it() {
    loom::model(|| {
        let leases = Leases::<2>::new();
        let owner = spawn(&leases, |leases| {
            leases.key_is_present.store(true, Relaxed);
            leases.line().void(|entry| entry.name() == 1);
        });
        assert!(matches!(leases.claim(1, 1), Claim::Won(_)));
        let sees_write = leases.key_is_present.load(Relaxed);
        owner.join().unwrap();
        assert!(sees_write || leases.open(1) == 0);
    });
}

#[test]
fn passing_over_a_lease_never_undoes_its_voiding() {
    loom::model(|| {
        let leases = Leases::<2>::new();
        leases.claim(1, 1);
        leases.claim(2, 2);
        leases.line().void(|entry| entry.name() == 2);
        let owner = spawn(&leases, |leases| leases.line().void(|entry| entry.name() == 1));
        assert!(matches!(leases.claim(3, 3), Claim::Won(_)));
        owner.join().unwrap();
        assert_eq!((leases.open(1), leases.open(3)), (0, 1));
    });
}
