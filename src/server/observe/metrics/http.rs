//! As much HTTP as a scraper needs: one GET for each connection.

use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use socket2::Socket;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime;
use tokio::task::AbortHandle;
use tokio::time::{sleep, timeout};

/// One more ends the oldest, so that idle connections cannot keep a probe out.
const MAX_CONNECTIONS: usize = 32;
const MAX_REQUEST_BYTES: usize = 8 << 10;
const MAX_HEADERS: usize = 64;
const TIMEOUT: Duration = Duration::from_secs(10);
/// After a failure to accept, usually for lack of descriptors.
const BACKOFF: Duration = Duration::from_millis(100);

/// The status of a response.
#[derive(Clone, Copy)]
pub enum HttpStatus {
    Ok,
    BadRequest,
    NotFound,
    BadMethod,
    TooLarge,
    Unavailable,
}

type Site = dyn Fn(&str) -> (HttpStatus, String) + Send + Sync;

/// `site` is given a path, and returns the page.
pub fn spawn(
    listener: Socket,
    site: impl Fn(&str) -> (HttpStatus, String) + Send + Sync + 'static,
) -> io::Result<()> {
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    listener.set_nonblocking(true)?;
    let listener = runtime.block_on(async { TcpListener::from_std(listener.into()) })?;
    let serve = move || runtime.block_on(accept(listener, Arc::new(site)));
    thread::Builder::new().name("metrics".into()).spawn(serve).map(drop)
}

async fn accept(listener: TcpListener, site: Arc<Site>) {
    let mut open: Vec<AbortHandle> = Vec::new();
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(BACKOFF).await;
            continue;
        };
        open.retain(|task| !task.is_finished());
        if open.len() == MAX_CONNECTIONS {
            open.remove(0).abort();
        }
        open.push(tokio::spawn(timeout(TIMEOUT, answer(stream, site.clone()))).abort_handle());
        tokio::task::yield_now().await;
    }
}

async fn answer(mut stream: TcpStream, site: Arc<Site>) -> io::Result<()> {
    let mut input = Vec::with_capacity(MAX_REQUEST_BYTES);
    let ((status, page), is_head) = loop {
        if stream.read_buf(&mut input).await? == 0 {
            return Ok(());
        }
        let mut headers = [httparse::EMPTY_HEADER; MAX_HEADERS];
        let mut request = httparse::Request::new(&mut headers);
        let status = match (request.parse(&input), request.method, request.path) {
            (Ok(httparse::Status::Partial), ..) if input.len() < MAX_REQUEST_BYTES => continue,
            (Ok(httparse::Status::Partial), ..) => HttpStatus::TooLarge,
            (Ok(_), Some(method @ ("GET" | "HEAD")), Some(target)) => {
                let path = target.split_once('?').map_or(target, |(path, _)| path);
                break (site(path), method == "HEAD");
            }
            (Ok(_), ..) => HttpStatus::BadMethod,
            (Err(_), ..) => HttpStatus::BadRequest,
        };
        break ((status, String::new()), false);
    };
    let reply = format!(
        "HTTP/1.1 {}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n{}",
        status.line(),
        page.len(),
        if is_head { "" } else { &page },
    );
    stream.write_all(reply.as_bytes()).await
}

impl HttpStatus {
    fn line(self) -> &'static str {
        match self {
            Self::Ok => "200 OK",
            Self::BadRequest => "400 Bad Request",
            Self::NotFound => "404 Not Found",
            Self::BadMethod => "405 Method Not Allowed",
            Self::TooLarge => "431 Request Header Fields Too Large",
            Self::Unavailable => "503 Service Unavailable",
        }
    }
}
