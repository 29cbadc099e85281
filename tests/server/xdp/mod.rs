//! `--xdp`, between two network namespaces.

/// Makes two tests of each function, which gets a [`Launch`] of one driver.
macro_rules! as_root_on_both_drivers {
    ($(fn $name:ident($launch:ident) $body:block)+) => {$(
        fn $name($launch: $crate::harness::Launch) $body

        mod $name {
            #[test]
            #[ignore = "needs root; see scripts/test"]
            fn as_root_on_io_uring() {
                super::$name($crate::harness::Launch::bare().flags("--driver io_uring"));
            }

            #[test]
            #[ignore = "needs root; see scripts/test"]
            fn as_root_on_epoll() {
                super::$name($crate::harness::Launch::bare().flags("--driver epoll"));
            }
        }
    )+};
}

mod bench;
mod filter;
mod lifetime;
mod link;
mod serving;
