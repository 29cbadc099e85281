//! A thread that reads the certificates for `refresh_certs`, so that no core waits for a file.

use std::sync::{Arc, OnceLock};
use std::{io, iter, thread};

use crossbeam::channel::{Receiver, Sender, unbounded};

use super::tls::Certificates;

/// It is set once the files have been read.
pub type Outcome = Arc<OnceLock<Result<(), String>>>;

/// A connection has one order out at most.
pub struct Refresher {
    orders: Sender<Outcome>,
    inbox: Receiver<Outcome>,
}

impl Refresher {
    pub fn new() -> Self {
        let (orders, inbox) = unbounded();
        Self { orders, inbox }
    }

    pub fn order(&self) -> Outcome {
        let outcome = Outcome::default();
        let _ = self.orders.send(Arc::clone(&outcome));
        outcome
    }

    pub fn spawn(
        &'static self,
        certificates: &'static Certificates,
        wake_cores: impl Fn() + Send + 'static,
    ) -> io::Result<()> {
        let serve = move || {
            for first in &self.inbox {
                let orders: Vec<_> = iter::once(first).chain(self.inbox.try_iter()).collect();
                let outcome = certificates.reload();
                for order in orders {
                    order.get_or_init(|| outcome.clone());
                }
                wake_cores();
            }
        };
        thread::Builder::new().name("certificates".into()).spawn(serve).map(drop)
    }
}
