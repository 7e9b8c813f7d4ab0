//! One list and one watch, as requests to the API server. Nothing here is retried.

use std::{pin::pin, time::Duration};

use futures::AsyncBufReadExt;
use kube::{
    Client,
    api::{ListParams, WatchParams},
    core::{Request, Status},
};
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::timeout;

use super::{event::Event, target::WatchTarget};
use crate::{
    answers::{self, ListPage, ResumePoint},
    api_error::ApiError,
};

/// The server ends each watch after this long, so a connection that is still open later has
/// stalled.
const WATCH_SECONDS: u32 = 45;
const STALLED_AFTER: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 10);

#[derive(Deserialize)]
struct WatchLine<'a> {
    r#type: &'a str,
    object: &'a RawValue,
}

/// Lists at the newest version, never at "0", which can go back in time. Returns that version.
pub async fn list(
    client: &Client,
    target: &WatchTarget,
    page_size: u32,
    on: &mut impl FnMut(Event<&str>),
) -> Result<String, ApiError> {
    on(Event::Listing);
    let mut params = ListParams::default().limit(page_size);
    params.label_selector = target.labels.clone();
    params.field_selector = target.fields.clone();
    loop {
        let request = Request::new(&target.path).list(&params)?;
        let body = answers::text(client, request).await?;
        let page: ListPage = serde_json::from_str(&body)?;
        for item in page.items.unwrap_or_default() {
            on(Event::Applied(item.get()));
        }
        if page.metadata.r#continue.is_empty() {
            on(Event::Listed);
            return Ok(page.metadata.resource_version);
        }
        params.continue_token = Some(page.metadata.r#continue);
    }
}

/// Watches from `version` until the server ends the stream, or it fails or stalls. In each case
/// `version` is then where the next watch must begin.
pub async fn watch(
    client: &Client,
    target: &WatchTarget,
    version: &mut String,
    on: &mut impl FnMut(Event<&str>),
) -> Result<(), ApiError> {
    // Only the last line's version is read. Reading each would be another pass over every object.
    let mut last_line = String::new();
    let reading = read_changes(client, target, version, &mut last_line, on);
    let outcome = timeout(STALLED_AFTER, reading).await;
    if let Some(newer) = version_of(&last_line) {
        *version = newer;
    }

    outcome.unwrap_or_else(|_| {
        Err(ApiError {
            code: None,
            message: "the watch stalled".to_owned(),
        })
    })
}

/// Passes on each change. `last_line` is kept as the last line that was dealt with.
async fn read_changes(
    client: &Client,
    target: &WatchTarget,
    version: &str,
    last_line: &mut String,
    on: &mut impl FnMut(Event<&str>),
) -> Result<(), ApiError> {
    let mut params = WatchParams::default().timeout(WATCH_SECONDS);
    params.label_selector = target.labels.clone();
    params.field_selector = target.fields.clone();
    let request = Request::new(&target.path).watch(&params, version)?;
    let mut body = pin!(client.request_stream(request).await?);
    on(Event::Watching);

    loop {
        let mut bytes = Vec::new();
        let read = body.read_until(b'\n', &mut bytes).await;
        if read.map_err(|error| ApiError::other(&error))? == 0 {
            return Ok(());
        }
        let text = answers::lossy_text(bytes);
        let line: WatchLine = serde_json::from_str(&text)?;
        let json = line.object.get();
        match line.r#type {
            "ADDED" | "MODIFIED" => on(Event::Applied(json)),
            "DELETED" => on(Event::Deleted(json)),
            "ERROR" => {
                let status: Status = serde_json::from_str(json)?;
                return Err(kube::Error::Api(status.boxed()).into());
            }
            // A bookmark only moves the version on.
            _ => {}
        }
        *last_line = text;
    }
}

/// The version of the object in a line of a watch.
fn version_of(line: &str) -> Option<String> {
    #[derive(Deserialize)]
    struct Versioned {
        metadata: ResumePoint,
    }

    let line: WatchLine = serde_json::from_str(line).ok()?;
    let object: Versioned = serde_json::from_str(line.object.get()).ok()?;
    Some(object.metadata.resource_version)
}
