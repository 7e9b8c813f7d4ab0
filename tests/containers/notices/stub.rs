//! Stands in front of moto. It answers the two calls about hooks that moto lacks, records every
//! call, and can hold or refuse one.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex, MutexGuard},
};

use axum::{Router, extract::State};
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use tokio::net::TcpListener;

use super::moto;
use crate::fixtures::*;

/// A group that Auto Scaling does not know.
pub const UNKNOWN_GROUP: &str = "elsewhere";

pub const HEARTBEAT: &str = "RecordLifecycleActionHeartbeat";
pub const COMPLETE: &str = "CompleteLifecycleAction";
pub const DESCRIBE: &str = "DescribeInstances";
pub const RECEIVE: &str = "ReceiveMessage";
pub const HIDE: &str = "ChangeMessageVisibility";
pub const DELETE: &str = "DeleteMessage";

#[derive(Clone, Debug)]
pub struct Call {
    pub action: String,
    pub form: HashMap<String, String>,
    pub headers: HeaderMap,
}

#[derive(Clone, Copy, Debug)]
pub enum Mishap {
    /// The call is lost on its way, and never answered.
    LoseRequest,
    /// The call is carried out, and never answered.
    LoseAnswer,
    /// The call is refused with this code.
    Refuse(&'static str),
}

#[derive(Default)]
pub struct StubState {
    /// The tokens of the hooks that wait to be completed.
    pub open_hooks: HashSet<String>,
    /// What befalls the calls of an action.
    pub mishaps: HashMap<&'static str, Mishap>,
    pub calls: Vec<Call>,
}

#[derive(Clone)]
pub struct Stub {
    pub url: String,
    moto_url: String,
    http: reqwest::Client,
    state: Arc<Mutex<StubState>>,
}

impl Stub {
    /// Serves until the test's runtime ends.
    pub async fn before(moto_url: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stub = Self {
            url: format!("http://{}", listener.local_addr().unwrap()),
            moto_url: moto_url.to_owned(),
            http: moto::http(),
            state: Arc::default(),
        };
        let routes = Router::new().fallback(serve).with_state(stub.clone());
        tokio::spawn(axum::serve(listener, routes).into_future());
        stub
    }

    pub fn state(&self) -> MutexGuard<'_, StubState> {
        self.state.lock().unwrap()
    }

    pub fn calls(&self, action: &str) -> Vec<Call> {
        let mut calls = self.state().calls.clone();
        calls.retain(|call| call.action == action);
        calls
    }

    /// Waits for this many more calls of the action.
    pub async fn wait_for_more(&self, action: &str, count: usize) {
        self.wait_for(action, self.calls(action).len() + count)
            .await;
    }

    /// Waits until the action has been called this often in all.
    pub async fn wait_for(&self, action: &str, count: usize) {
        let what = format!("{count} calls of {action}");
        until(&what, async || self.calls(action).len() >= count).await;
    }

    async fn carry_out(&self, call: &Call, body: Bytes) -> (StatusCode, String) {
        if [HEARTBEAT, COMPLETE].contains(&call.action.as_str()) {
            let token = &call.form["LifecycleActionToken"];
            let mut state = self.state();
            if !state.open_hooks.contains(token) {
                let (status, body) = refusal("ValidationError", call);
                let is_known = call.form["AutoScalingGroupName"] != UNKNOWN_GROUP;
                let words = if is_known {
                    "No active Lifecycle Action found"
                } else {
                    "Not found"
                };
                return (
                    status,
                    body.replace("<Message>", &format!("<Message>{words} ")),
                );
            }
            if call.action == COMPLETE {
                state.open_hooks.remove(token);
            }
            return (StatusCode::OK, format!("<{}Response/>", call.action));
        }
        let request = self.http.post(&self.moto_url).headers(call.headers.clone());
        match request.body(body).send().await {
            Ok(response) => (response.status(), response.text().await.unwrap_or_default()),
            Err(error) => (StatusCode::BAD_GATEWAY, error.to_string()),
        }
    }
}

async fn serve(State(stub): State<Stub>, headers: HeaderMap, body: Bytes) -> (StatusCode, String) {
    let form: HashMap<_, _> = form_urlencoded::parse(&body).into_owned().collect();
    let action = match headers.get("x-amz-target") {
        Some(target) => target.to_str().unwrap().replace("AmazonSQS.", ""),
        None => form.get("Action").cloned().unwrap_or_default(),
    };
    let call = Call {
        action,
        form,
        headers,
    };
    let mishap = stub.state().mishaps.get(call.action.as_str()).copied();
    stub.state().calls.push(call.clone());

    match mishap {
        None => stub.carry_out(&call, body).await,
        Some(Mishap::Refuse(code)) => refusal(code, &call),
        Some(Mishap::LoseRequest) => std::future::pending().await,
        Some(Mishap::LoseAnswer) => {
            stub.carry_out(&call, body).await;
            std::future::pending().await
        }
    }
}

/// AWS's messages quote the request, tokens included, and so does this one.
fn refusal(code: &str, call: &Call) -> (StatusCode, String) {
    let error = format!("<Error><Code>{code}</Code><Message>{call:?}</Message></Error>");
    (
        StatusCode::BAD_REQUEST,
        format!("<ErrorResponse>{error}</ErrorResponse>"),
    )
}
