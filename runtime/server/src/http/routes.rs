//! Which path does what.

use std::sync::Arc;

use axum::extract::Request;
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::response::{IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use sinter_chat::{ErrorKind, Fields, RequestError, TextModel, quoted};

use super::exchange::{self, ReadExchange};
use super::prepare::{lease, prepare};
use super::{State, access, json_response, markdown, metrics, page, refusal};
use crate::api::{self, tokens};

enum Route {
    Page(&'static page::File),
    Markdown,
    Health,
    Metrics,
    Models,
    Model,
    Tokens(fn(&Fields, &TextModel) -> Result<Value, RequestError>),
    Generate(&'static str, ReadExchange),
}

fn route(path: &str) -> Option<Route> {
    Some(match path {
        "/page/markdown" => Route::Markdown,
        "/health" => Route::Health,
        "/metrics" => Route::Metrics,
        "/v1/models" => Route::Models,
        "/tokenize" => Route::Tokens(tokens::tokenize),
        "/detokenize" => Route::Tokens(tokens::detokenize),
        "/v1/messages/count_tokens" => Route::Tokens(tokens::count_message_tokens),
        "/v1/chat/completions" => Route::Generate("chat", api::chat_completions::read),
        "/v1/completions" => Route::Generate("completions", api::completions::read),
        "/infill" => Route::Generate("infill", api::infill::read),
        "/v1/messages" => Route::Generate("messages", api::messages::read),
        "/v1/responses" => Route::Generate("responses", api::responses::read),
        _ if path.starts_with("/v1/models/") => Route::Model,
        _ => Route::Page(page::FILES.iter().find(|file| file.path == path)?),
    })
}

pub async fn answer(state: Arc<State>, request: Request) -> Response {
    let path = request.uri().path().to_owned();
    let (cors, outcome) = match access::cors_headers(&state.options, state.is_loopback, request.headers()) {
        Ok(cors) => (cors, dispatch(state, &path, request).await),
        Err(error) => (Default::default(), Err(error)),
    };
    let mut response = outcome.unwrap_or_else(|error| {
        if path != "/health" && route(&path).is_some() {
            refusal::log(&path, &error);
        }
        refusal::response(&path, &error)
    });
    response.headers_mut().extend(cors);
    response.headers_mut().insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

async fn dispatch(state: Arc<State>, path: &str, request: Request) -> Result<Response, RequestError> {
    if request.method() == Method::OPTIONS {
        return Ok(StatusCode::NO_CONTENT.into_response());
    }
    let route = route(path);
    if !matches!(route, Some(Route::Health | Route::Page(_))) {
        access::check_key(&state.options, request.headers())?;
    }
    let route =
        route.ok_or_else(|| RequestError::new(ErrorKind::NotFound, format!("there is no route {}", quoted(path))))?;
    let takes_body = matches!(route, Route::Markdown | Route::Tokens(_) | Route::Generate(..));
    let wanted = if takes_body { Method::POST } else { Method::GET };
    if request.method() != wanted && (wanted != Method::GET || request.method() != Method::HEAD) {
        return Err(RequestError::new(ErrorKind::WrongMethod, format!("{} takes {wanted}", quoted(path))));
    }
    let reply = match route {
        Route::Page(file) => return Ok(file.response()),
        Route::Markdown => {
            let body = state.bodies.read(request.into_body()).await?;
            let parsed = prepare(state, body, |fields, _, _| Ok(markdown::parse(fields)?.to_string()));
            return parsed.await.map(json_response);
        }
        Route::Metrics => {
            let text = state.models.metrics_text();
            return Ok(([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], text).into_response());
        }
        Route::Generate(api, read) => {
            let body = state.bodies.read(request.into_body()).await?;
            return exchange::run(state, path, api, read, body).await;
        }
        Route::Health => state.models.check_health().map(|()| json!({"status": "ok"}))?,
        Route::Models => {
            let cards = (0..state.models.names().len()).map(|index| state.models.card(index, state.created));
            json!({"object": "list", "data": cards.collect::<Result<Vec<_>, _>>()?})
        }
        Route::Model => {
            let name = percent_decode_str(&path["/v1/models/".len()..]).decode_utf8_lossy();
            state.models.card(state.models.find(&name)?, state.created)?
        }
        Route::Tokens(count) => {
            let (lease, body) = lease(&state, state.bodies.read(request.into_body()).await?).await?;
            let counted = prepare(state, body, move |fields, _, _| Ok(count(fields, &lease.served.model)?.to_string()));
            return counted.await.map(json_response);
        }
    };
    Ok(json_response(reply.to_string()))
}
