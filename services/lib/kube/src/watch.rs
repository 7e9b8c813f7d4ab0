//! A paged list, then a watch, for ever.
//!
//! kube-runtime's watcher does not say when a broken watch works again, which the cache's heartbeats report, and
//! it decodes every object into a type, where the cache wants the JSON.

use std::{pin::pin, time::Duration};

use farnode_server::Backoff;
use futures::{AsyncBufReadExt, TryStreamExt};
use kube::{
    Client,
    api::{ListParams, WatchParams},
    core::{Request, Status},
};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::value::RawValue;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::ApiError;

const PAGE_SIZE: u32 = 500;
/// Events pile up and are not kept, so large pages of them would be what a process's memory grows by with each relist.
const EVENT_PAGE_SIZE: u32 = 50;
const RETRY: Backoff = Backoff::from_millis(100, 5000);

/// The server ends each watch after this long, so a connection that is still open later has stalled.
const WATCH_SECONDS: u32 = 45;
const STALLED_AFTER: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);

/// What to watch.
#[derive(Clone, Debug, Default)]
pub struct Target {
    /// The collection, such as `/api/v1/nodes`.
    pub path: String,
    pub labels: Option<String>,
    pub fields: Option<String>,
}

#[derive(Debug)]
pub enum Event<T> {
    /// A list begins, and any before it is void.
    Listing,
    /// An object of the list, or one that changed since.
    Applied(T),
    /// The list is whole: whatever it did not hold is gone.
    Listed,
    /// The object was deleted, or no longer matches the target.
    Deleted(T),
    /// The watch is established.
    Watching,
    /// A request failed, and will be tried again.
    Failed(ApiError),
}

/// Follows the target until dropped, passing each object as JSON. No error is fatal.
pub async fn follow_json(client: &Client, target: &Target, mut on: impl FnMut(Event<&str>)) {
    let (mut version, mut failures) = (None, 0);
    loop {
        let began = Instant::now();
        let result = match &mut version {
            None => list(client, target, &mut on)
                .await
                .map(|listed| version = Some(listed)),
            Some(version) => {
                let stalled = |_| ApiError {
                    code: None,
                    message: "the watch stalled".to_owned(),
                };
                let mut last = String::new();
                let ended = timeout(
                    STALLED_AFTER,
                    watch(client, target, version, &mut last, &mut on),
                )
                .await;
                version_of(&last)
                    .into_iter()
                    .for_each(|newer| *version = newer);
                // Not on a mere list: a watch that always fails with 410 would then relist without pause.
                if began.elapsed() > RETRY.longest {
                    failures = 0;
                }
                sleep_until(began + RETRY.first).await;
                ended.map_err(stalled).flatten()
            }
        };
        if let Err(error) = result {
            // 410: the version was compacted away. 504: it is from the future, as after a restore of etcd.
            if error.is(410) || error.is(504) {
                version = None;
            }
            failures += 1;
            on(Event::Failed(error));
            sleep(RETRY.jittered(failures)).await;
        }
    }
}

/// Like [`follow_json`], with typed objects, logging the first failure of each outage.
pub async fn follow<K: DeserializeOwned>(
    client: &Client,
    target: &Target,
    mut on: impl FnMut(Event<K>),
) {
    let mut outage = Outage::default();
    follow_json(client, target, |event| {
        outage.note(target, &event);
        let decoded = match event {
            Event::Applied(json) => serde_json::from_str(json).map(Event::Applied),
            Event::Deleted(json) => serde_json::from_str(json).map(Event::Deleted),
            Event::Listing => Ok(Event::Listing),
            Event::Listed => Ok(Event::Listed),
            Event::Watching => Ok(Event::Watching),
            Event::Failed(error) => Ok(Event::Failed(error)),
        };
        match decoded {
            Ok(event) => on(event),
            Err(error) => tracing::error!(path = target.path, error = %ApiError::from(error), "cannot read an object"),
        }
    })
    .await;
}

/// Logs when a watch breaks and when it works again, but not each attempt between.
#[derive(Default)]
pub struct Outage(bool);

impl Outage {
    pub fn note<T>(&mut self, target: &Target, event: &Event<T>) {
        match event {
            Event::Failed(error) if !self.0 && !error.is(410) => {
                tracing::warn!(path = target.path, %error, "cannot watch the API server; retrying");
                self.0 = true;
            }
            Event::Watching if std::mem::take(&mut self.0) => {
                tracing::info!(path = target.path, "watching again")
            }
            _ => {}
        }
    }
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Position {
    resource_version: String,
    r#continue: String,
}

/// Lists at the newest version, never at "0", which can go back in time. Returns that version.
async fn list(
    client: &Client,
    target: &Target,
    on: &mut impl FnMut(Event<&str>),
) -> Result<String, ApiError> {
    #[derive(Deserialize)]
    struct Page<'a> {
        metadata: Position,
        #[serde(borrow)]
        items: Option<Vec<&'a RawValue>>,
    }

    on(Event::Listing);
    let page_size = if target.path == "/api/v1/events" {
        EVENT_PAGE_SIZE
    } else {
        PAGE_SIZE
    };
    let mut params = ListParams::default().limit(page_size);
    (params.label_selector, params.field_selector) = (target.labels.clone(), target.fields.clone());
    loop {
        let body = client
            .request_text(Request::new(&target.path).list(&params)?)
            .await?;
        let page: Page = serde_json::from_str(&body)?;
        page.items
            .into_iter()
            .flatten()
            .for_each(|item| on(Event::Applied(item.get())));
        if page.metadata.r#continue.is_empty() {
            on(Event::Listed);
            return Ok(page.metadata.resource_version);
        }
        params.continue_token = Some(page.metadata.r#continue);
    }
}

/// The version of the object in a line of a watch.
fn version_of(line: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Line {
        object: Versioned,
    }
    #[derive(Deserialize)]
    struct Versioned {
        metadata: Position,
    }
    Some(
        serde_json::from_str::<Line>(line)
            .ok()?
            .object
            .metadata
            .resource_version,
    )
}

/// Watches from `version` until the server ends the stream. It keeps the `last` line that it passed on, since reading
/// the version of each would be another pass over every object.
async fn watch(
    client: &Client,
    target: &Target,
    version: &str,
    last: &mut String,
    on: &mut impl FnMut(Event<&str>),
) -> Result<(), ApiError> {
    #[derive(Deserialize)]
    struct Line<'a> {
        r#type: &'a str,
        object: &'a RawValue,
    }

    let mut params = WatchParams::default().timeout(WATCH_SECONDS);
    (params.label_selector, params.field_selector) = (target.labels.clone(), target.fields.clone());
    let body = client
        .request_stream(Request::new(&target.path).watch(&params, version)?)
        .await?;
    on(Event::Watching);
    let mut lines = pin!(body.lines());
    while let Some(text) = lines
        .try_next()
        .await
        .map_err(|error| ApiError::other(&error))?
    {
        let line: Line = serde_json::from_str(&text)?;
        let json = line.object.get();
        match line.r#type {
            "ADDED" | "MODIFIED" => on(Event::Applied(json)),
            "DELETED" => on(Event::Deleted(json)),
            "ERROR" => {
                return Err(kube::Error::Api(serde_json::from_str::<Status>(json)?.boxed()).into());
            }
            _ => {}
        }
        *last = text;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use futures::{StreamExt, stream};
    use hyper::body::Frame;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_connection_that_goes_silent_is_given_up_and_the_watch_resumes_where_it_was() {
        let (asked, mut requests) = tokio::sync::mpsc::unbounded_channel();
        let server = tower::service_fn(move |request: http::Request<_>| {
            let query = request.uri().query().unwrap().to_owned();
            let (text, then) = match query.contains("watch=true") {
                true => (
                    r#"{"type": "ADDED", "object": {"metadata": {"resourceVersion": "8"}}}"#,
                    stream::pending().boxed(),
                ),
                false => (
                    r#"{"metadata": {"resourceVersion": "7"}}"#,
                    stream::empty().boxed(),
                ),
            };
            asked.send((query, Instant::now())).unwrap();
            let frames = stream::iter([Ok::<_, Infallible>(Frame::data(bytes::Bytes::from(
                format!("{text}\n"),
            )))]);
            async {
                Ok::<_, Infallible>(http::Response::new(http_body_util::StreamBody::new(
                    frames.chain(then),
                )))
            }
        });
        let (client, target) = (
            Client::new(server, "default"),
            Target {
                path: "/pods".into(),
                ..Default::default()
            },
        );
        timeout(
            Duration::from_secs(60),
            follow_json(&client, &target, |_| {}),
        )
        .await
        .unwrap_err();
        let [_list, first, second] = [(); 3].map(|()| requests.try_recv().unwrap());
        assert!(first.0.contains("resourceVersion=7") && second.0.contains("resourceVersion=8"));
        assert_eq!((second.1 - first.1).as_secs(), 55);
    }
}
