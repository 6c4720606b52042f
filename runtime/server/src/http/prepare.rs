//! Keeps long work off the HTTP thread, which has to go on with every stream and with `/health`.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use sinter_chat::{Cancellation, Fields, RequestError, catch_panic, parse_body};
use tokio::sync::OwnedSemaphorePermit;

use super::State;
use super::body::{Received, SMALL_BODY_BYTES};
use super::models::Lease;

/// Runs `work` on another thread. A panic there is the request's error.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, RequestError> + Send + 'static,
) -> Result<T, RequestError> {
    let done = tokio::task::spawn_blocking(|| catch_panic(work)).await;
    done.map_err(|_| RequestError::unavailable("the server is stopping"))?
}

struct CancelOnDrop(Cancellation);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

async fn take_turn(state: &State, body: &Received) -> Option<OwnedSemaphorePermit> {
    let lane = if body.bytes.len() > SMALL_BODY_BYTES { &state.preparing_large } else { &state.preparing };
    lane.clone().acquire_owned().await.ok()
}

/// Waits for the model that the body names. Only the name is kept meanwhile, as parsed JSON takes many times its size.
pub async fn lease(state: &State, body: Received) -> Result<(Lease, Received), RequestError> {
    if state.models.names().len() == 1 {
        return Ok((state.models.lease(None).await?, body));
    }
    let turn = take_turn(state, &body).await;
    let read_name = move || {
        let _held = turn;
        let name = Fields::of_body(&parse_body(&body.bytes)?)?.text("model")?.map(String::from);
        Ok((name, body))
    };
    let (name, body) = off_thread(read_name).await?;
    let index = name.filter(|name| !name.is_empty()).map(|name| state.models.find(&name)).transpose()?;
    Ok((state.models.lease(index).await?, body))
}

/// Parses the body and does `work` in its turn. If the client leaves, this future is dropped, and `work` is told so.
pub async fn prepare<T: Send + 'static>(
    state: Arc<State>,
    body: Received,
    work: impl FnOnce(&Fields, &Arc<State>, &Cancellation) -> Result<T, RequestError> + Send + 'static,
) -> Result<T, RequestError> {
    let turn = take_turn(&state, &body).await;
    let cancellation = Cancellation::default();
    let _guard = CancelOnDrop(cancellation.clone());
    off_thread(move || {
        let (_held, bytes) = ((turn, body.memory), body.bytes);
        let json = parse_body(&bytes);
        drop(bytes);
        let outcome = json.and_then(|json| work(&Fields::of_body(&json)?, &state, &cancellation));
        state.heap_is_dirty.store(true, Ordering::Relaxed);
        outcome
    })
    .await
}

#[cfg(test)]
mod tests {
    use sinter_chat::ErrorKind;

    use super::*;

    #[tokio::test]
    async fn a_panic_fails_only_its_own_request() {
        let failed = off_thread::<()>(|| panic!("a library's bug")).await.unwrap_err();
        assert_eq!(failed.kind, ErrorKind::Internal);
        assert_eq!(off_thread(|| Ok(7)).await, Ok(7));
    }
}
