//! Accepts connections and serves HTTP/1 on each, until the server stops.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use super::{State, Stopper, routes};

/// The usual cause is that no file descriptor is left, which takes a while to pass.
const PAUSE_AFTER_ERROR: Duration = Duration::from_millis(100);

/// Returns once the port and every connection have closed.
pub async fn accept(listener: TcpListener, state: Arc<State>, stopper: Stopper) {
    let mut connections = JoinSet::new();
    loop {
        tokio::select! {
            () = stopper.clone().stopped() => break,
            Some(_) = connections.join_next() => {}
            accepted = listener.accept() => match accepted {
                Ok((stream, _)) => _ = connections.spawn(serve(stream, state.clone(), stopper.clone())),
                Err(error) => {
                    tracing::warn!("cannot accept a connection: {error}");
                    tokio::time::sleep(PAUSE_AFTER_ERROR).await;
                }
            },
        }
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

async fn serve(stream: TcpStream, state: Arc<State>, stopper: Stopper) {
    // Events are small, and must not wait for the previous one to be acknowledged.
    _ = stream.set_nodelay(true);
    let mut builder = http1::Builder::new();
    builder.timer(TokioTimer::new()).header_read_timeout(state.options.header_timeout);
    let service = service_fn(|request: hyper::Request<_>| {
        let answer = routes::answer(state.clone(), request.map(Body::new));
        async { Ok::<_, Infallible>(answer.await) }
    });
    let mut connection = std::pin::pin!(builder.serve_connection(TokioIo::new(stream), service));
    tokio::select! {
        _ = connection.as_mut() => return,
        () = stopper.stopped() => connection.as_mut().graceful_shutdown(),
    }
    _ = connection.await;
}
