//! `/containerLogs`

use axum::{
    body::Body,
    response::{IntoResponse, Response},
};
use farnode_clients::provider::Provider;
use farnode_proto::{
    provider::{Capability, LogsRequest},
    time::from_timestamp,
};
use farnode_server::text::one_line;
use futures::stream;
use http::header::CONTENT_TYPE;
use jiff::Timestamp;

use crate::routes::{Query, Refusal, Upstream};

/// The request but for its pod, and the limit in bytes.
fn options(query: &Query, now: Timestamp) -> Result<(LogsRequest, u64), Refusal> {
    let number = |name: &str, least: u64| {
        let parse = |text: &str| {
            text.parse()
                .ok()
                .filter(|number| *number >= least)
                .ok_or_else(|| {
                    Refusal::bad(format!(
                        "{name} must be a whole number from {least}, not {:?}",
                        one_line(text)
                    ))
                })
        };
        query.all(name).next().map(parse).transpose()
    };
    let since_time = query.all("sinceTime").next().map(|text| {
        text.parse::<Timestamp>()
            .map_err(|_| Refusal::bad("sinceTime must be an RFC 3339 time"))
    });
    let since = match (number("sinceSeconds", 1)?, since_time.transpose()?) {
        (Some(_), Some(_)) => return Err(Refusal::bad("give sinceSeconds or sinceTime, not both")),
        (Some(seconds), None) => now
            .checked_sub(std::time::Duration::from_secs(seconds))
            .ok(),
        (None, time) => time,
    };
    if query.all("stream").any(|stream| stream != "All") {
        return Err(Refusal::bad(
            "this node serves stdout and stderr only together",
        ));
    }
    let [follow, previous, timestamps] =
        ["follow", "previous", "timestamps"].map(|name| query.is_set(name));
    let request = LogsRequest {
        follow,
        previous,
        timestamps,
        tail_lines: number("tailLines", 0)?,
        since: since.map(from_timestamp),
        ..Default::default()
    };
    Ok((request, number("limitBytes", 1)?.unwrap_or(u64::MAX)))
}

pub async fn serve(
    provider: Provider,
    uid: String,
    container: &str,
    query: &Query,
) -> Result<Response, Refusal> {
    let (request, limit) = options(query, Timestamp::now())?;
    let upstream = Upstream::open(provider, Capability::Logs).await?;
    let logs = upstream
        .session
        .streams()
        .logs(LogsRequest {
            uid,
            container: container.to_owned(),
            ..request
        })
        .await;
    let logs = logs
        .map_err(|status| upstream.refusal(&status))?
        .into_inner();
    // Read only as the client reads. When it leaves, the body is dropped, and the provider's connection with it. An
    // error cuts the response short, so that it does not pass for the whole log.
    let chunks = stream::try_unfold(
        (upstream, logs, limit),
        async |(upstream, mut logs, left)| {
            let Some(mut response) = (if left == 0 {
                None
            } else {
                logs.message().await?
            }) else {
                return Ok::<_, tonic::Status>(None);
            };
            response
                .data
                .truncate(left.try_into().unwrap_or(usize::MAX));
            let left = left - response.data.len() as u64;
            Ok(Some((response.data, (upstream, logs, left))))
        },
    );
    Ok(([(CONTENT_TYPE, "text/plain")], Body::from_stream(chunks)).into_response())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_of_zero_is_not_unset_and_bad_options_are_named() {
        let parse = |text| options(&Query::parse(text), Timestamp::from_second(100).unwrap());
        let (request, limit) =
            parse("tailLines=0&follow=true&sinceSeconds=30&limitBytes=5").unwrap();
        assert_eq!(
            (
                request.tail_lines,
                request.follow,
                request.since.unwrap().seconds,
                limit
            ),
            (Some(0), true, 70, 5)
        );
        assert_eq!(parse("").unwrap().0.tail_lines, None);
        for (text, name) in [
            ("tailLines=-1", "tailLines"),
            ("limitBytes=0", "limitBytes"),
            ("sinceTime=noon", "sinceTime"),
            ("sinceSeconds=1&sinceTime=2030-01-01T00:00:00Z", "both"),
        ] {
            assert!(parse(text).unwrap_err().1.contains(name), "{text}");
        }
    }
}
