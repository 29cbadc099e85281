//! The store on kernels with other page sizes, which are multiples of this kernel's.

use std::sync::atomic::Ordering::Relaxed;
use std::thread;

use super::{Cache, key};
use crate::store::alloc::class::{PAGE_BYTES, PAGE_WORDS};
use crate::store::format::layout::{HeaderField, Page};
use crate::store::format::mapping::Mapping;
use crate::store::format::page_sizes::PageSizes;
use crate::store::{Config, ShardId, Store};

const MEMORY_BYTES: usize = 32 << 20;
const BASE_PAGE_BYTES: [usize; 3] = [4 << 10, 16 << 10, 64 << 10];

/// One store for each size that this kernel can imitate.
fn stores() -> impl Iterator<Item = (usize, Store)> {
    let is_possible = |&bytes: &usize| bytes >= PageSizes::of_kernel().base_bytes;
    BASE_PAGE_BYTES.into_iter().filter(is_possible).map(|base_bytes| {
        let mapping = Mapping::anonymous(MEMORY_BYTES, PageSizes::with_base(base_bytes)).unwrap();
        let config = Config { memory_bytes: MEMORY_BYTES, shards: 2, ..Config::default() };
        (base_bytes, Store::new(mapping, config).formatted())
    })
}

/// A page that the kernel has taken back reads as zero.
fn is_zero(store: &Store, page: Page) -> bool {
    store
        .mapping
        .memory()
        .words(page.start(), PAGE_WORDS)
        .iter()
        .all(|word| word.load(Relaxed) == 0)
}

#[test]
fn huge_pages_are_used_only_where_one_is_small() {
    let sizes = BASE_PAGE_BYTES.map(PageSizes::with_base);
    assert_eq!(sizes.map(|sizes| sizes.huge_bytes >> 20), [2, 32, 512]);
    assert_eq!(sizes.map(|sizes| sizes.fault_bytes() >> 10), [2048, 16, 64]);
}

#[test]
fn a_kernel_page_goes_back_once_all_that_it_holds_is_free() {
    for (base_bytes, store) in stores() {
        let (pool, memory) = (store.pool(), store.mapping.memory());
        let pages: Vec<_> = std::iter::from_fn(|| pool.take(ShardId(0), 0)).collect();
        pages.iter().for_each(|page| memory.store(page.start(), 1));
        store.header().set(HeaderField::PageLimit, 0);
        let (first, is_kept) = (store.layout.first_page.0, |page: usize| page.is_multiple_of(7));
        pages.iter().filter(|page| !is_kept(page.0)).for_each(|&page| pool.give_back(page));

        let together = base_bytes.div_ceil(PAGE_BYTES);
        for page in pages {
            let mut neighbours = (page.0 - page.0 % together..).take(together);
            let are_free = neighbours.all(|page| page >= first && !is_kept(page));
            assert_eq!(is_zero(&store, page), are_free, "{page:?} of {base_bytes}");
        }
    }
}

#[test]
fn a_page_that_another_core_has_just_taken_is_never_discarded() {
    let (_, store) = stores().last().unwrap();
    let (pool, memory) = (store.pool(), store.mapping.memory());
    // The first pages share a kernel page with the bookkeeping.
    while !(store.layout.first_page.0 + pool.touched()).is_multiple_of(4) {
        pool.take(ShardId(0), 0).unwrap();
    }
    let set_limit = |pages| store.header().set(HeaderField::PageLimit, pages);
    let churn = |id| {
        for _ in 0..50_000 {
            set_limit(100);
            let Some(page) = pool.take(id, 0) else { continue };
            memory.store(page.start(), 1);
            set_limit(0);
            assert!((0..100).all(|_| memory.load(page.start()) == 1));
            pool.give_back(page);
        }
    };
    thread::scope(|scope| store.shard_ids().for_each(|id| drop(scope.spawn(move || churn(id)))));
}

#[test]
fn a_lower_limit_gives_memory_back_and_harms_no_item() {
    for (base_bytes, store) in stores() {
        let mut cache = Cache::new(&store);
        (0..30_000).for_each(|number| cache.set(&key(number), &[b'v'; 1000]).unwrap());
        let in_use = store.pool().in_use();
        assert!(store.set_limit_bytes(8 << 20));
        cache.maintain();

        let touched = (store.layout.first_page.0..).take(store.pool().touched());
        let returned = touched.filter(|&page| is_zero(&store, Page(page))).count();
        let freed = in_use - store.pool().in_use();
        assert!(returned > freed / 4, "{returned} of {freed}, with pages of {base_bytes}");
        let values: Vec<_> = (0..30_000).filter_map(|number| cache.get(&key(number))).collect();
        assert_eq!(values.len() as u64, store.usage().items);
        assert!(values.iter().all(|value| value == &[b'v'; 1000]));
    }
}
