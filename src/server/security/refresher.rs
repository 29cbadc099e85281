//! A thread that reads the certificates for `refresh_certs`, so that no core waits for a file.

use std::sync::{Arc, OnceLock};
use std::{io, iter, thread};

use crossbeam::channel::{Receiver, Sender, unbounded};

use super::tls::Certificates;

/// The result of one `refresh_certs`, which is set once the files have been read.
pub type RefreshOutcome = Arc<OnceLock<Result<(), String>>>;

/// The queue of the thread that reads the certificates. A connection has one request in it at most.
pub struct CertificateRefresher {
    requests: Sender<RefreshOutcome>,
    inbox: Receiver<RefreshOutcome>,
}

impl Default for CertificateRefresher {
    fn default() -> Self {
        let (requests, inbox) = unbounded();
        Self { requests, inbox }
    }
}

impl CertificateRefresher {
    pub fn request(&self) -> RefreshOutcome {
        let outcome = RefreshOutcome::default();
        let _ = self.requests.send(Arc::clone(&outcome));
        outcome
    }

    pub fn spawn(
        &'static self,
        certificates: &'static Certificates,
        wake_cores: impl Fn() + Send + 'static,
    ) -> io::Result<()> {
        let serve = move || {
            for first in &self.inbox {
                let requests: Vec<_> = iter::once(first).chain(self.inbox.try_iter()).collect();
                let outcome = certificates.reload();
                for request in requests {
                    request.get_or_init(|| outcome.clone());
                }
                wake_cores();
            }
        };
        thread::Builder::new().name("certificates".into()).spawn(serve).map(drop)
    }
}
