//! Logs, exec, attach and port-forward, through the remote API server.

mod last_words;
mod stats;
mod tunnel;

use std::sync::Arc;

use bytes::Bytes;
use farnode_kube::{ApiError, raw::RawObject};
use farnode_proto::{
    provider::{
        LogsRequest, ProcessStart, StatsResponse, process_input::Kind as Input,
        process_output::Kind as Output,
    },
    time::to_timestamp,
};
use farnode_provider_kit::{
    Status, async_trait,
    logs::run_of,
    streams::{Incoming, Outgoing, Streams},
};
use futures::{AsyncReadExt, StreamExt, TryStreamExt, future::ready, stream};
use kube::Client;
pub use last_words::LastWords;
use serde_json::{Value, json};
pub use stats::Meter;

use crate::{
    backend::Provider,
    remote::{Resource, place},
};

fn path(pod: &RawObject, subresource: &str, query: &[(&str, String)]) -> String {
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(query)
        .finish();
    format!("{}/{subresource}?{query}", Resource::Pod.at(&place(pod)))
}

fn refusal(error: ApiError) -> Status {
    let message = format!("the remote cluster: {error}");
    if error.is(400) || error.is(404) {
        Status::failed_precondition(message)
    } else {
        Status::unavailable(message)
    }
}

fn broken(error: impl std::error::Error) -> Status {
    refusal(ApiError::other(&error))
}

async fn open_log(
    client: &Client,
    pod: &RawObject,
    request: &LogsRequest,
) -> Result<impl futures::AsyncBufRead + use<>, Status> {
    let switches = [
        ("follow", request.follow),
        ("previous", request.previous),
        ("timestamps", request.timestamps),
    ];
    let mut query = Vec::from(switches.map(|(name, on)| (name, on.to_string())));
    query.push(("container", request.container.clone()));
    query.extend(
        request
            .tail_lines
            .map(|lines| ("tailLines", lines.min(i64::MAX as u64).to_string())),
    );
    query.extend(to_timestamp(request.since).map(|time| ("sinceTime", time.to_string())));
    let request = http::Request::get(path(pod, "log", &query))
        .body(Vec::new())
        .map_err(broken)?;
    client
        .request_stream(request)
        .await
        .map_err(|error| refusal(error.into()))
}

/// What a process's last word, a Kubernetes Status, means.
fn outcome(json: &[u8]) -> Option<Result<Output, Status>> {
    let status: Value = serde_json::from_slice(json).ok()?;
    let causes = status["details"]["causes"].as_array().into_iter().flatten();
    let code = causes
        .filter(|cause| cause["reason"] == "ExitCode")
        .find_map(|cause| cause["message"].as_str()?.parse().ok());
    let failure = || {
        Status::unknown(format!(
            "the remote cluster: {}",
            status["message"].as_str().unwrap_or("the command failed")
        ))
    };
    Some(
        code.or((status["status"] == "Success").then_some(0))
            .map(Output::ExitCode)
            .ok_or_else(failure),
    )
}

impl Provider {
    fn live_pod(&self, uid: &str) -> Result<Arc<RawObject>, Status> {
        self.ledger.held(uid)?;
        self.remote_pod(uid)
            .ok_or_else(|| Status::failed_precondition("the pod is gone from the remote cluster"))
    }

    async fn process(
        &self,
        verb: &'static str,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        let container = self
            .ledger
            .held(&start.uid)?
            .status()
            .containers
            .into_iter()
            .find(|own| own.name == start.container);
        let container =
            container.ok_or_else(|| Status::not_found("the pod has no such container"))?;
        container.running().ok_or_else(|| {
            Status::failed_precondition(format!("container {} is not running", container.name))
        })?;

        let wanted = [
            ("error", true),
            ("stdin", start.stdin),
            ("stdout", true),
            ("stderr", !start.tty),
            ("resize", start.tty),
        ];
        let mut query: Vec<_> = start
            .command
            .into_iter()
            .map(|word| ("command", word))
            .collect();
        query.extend(
            wanted[1..4]
                .iter()
                .chain(&[("tty", start.tty)])
                .map(|(name, on)| (*name, on.to_string())),
        );
        query.push(("container", start.container));
        let input = input
            .chain(stream::iter([Input::CloseStdin(true)]))
            .filter_map(|input| {
                ready(match input {
                    Input::Stdin(data) => Some(("stdin", Some(data.into()))),
                    Input::CloseStdin(_) => Some(("stdin", None)),
                    Input::Resize(size) => Some((
                        "resize",
                        Some(
                            json!({"Width": size.width, "Height": size.height})
                                .to_string()
                                .into(),
                        ),
                    )),
                    Input::Start(_) => None,
                })
            });
        let kinds: Vec<_> = wanted
            .into_iter()
            .filter(|(_, on)| *on)
            .map(|(kind, _)| kind)
            .collect();
        let path = path(&*self.live_pod(&start.uid)?, verb, &query);
        let frames = tunnel::open(
            &self.remote.patient,
            &path,
            "v4.channel.k8s.io",
            &kinds,
            &[],
            input.boxed(),
        )
        .await?;
        let output = frames.try_filter_map(move |(kind, data): (_, Bytes)| {
            ready(match kind {
                "stdout" => Ok(Some(Output::Stdout(data.into()))),
                "stderr" => Ok(Some(Output::Stderr(data.into()))),
                _ if verb == "attach" => outcome(&data).transpose(),
                _ => outcome(&data)
                    .unwrap_or_else(|| {
                        Err(Status::unavailable(
                            "the connection to the remote cluster was lost",
                        ))
                    })
                    .map(Some),
            })
        });
        Ok(output.boxed())
    }
}

#[async_trait]
impl Streams for Provider {
    async fn logs(&self, request: LogsRequest) -> Result<Outgoing<Vec<u8>>, Status> {
        let status = self.ledger.held(&request.uid)?.status();
        run_of(&status, &request)?;
        let kept = || {
            self.pods
                .lock()
                .held
                .get(&request.uid)?
                .last_words
                .clone()
                .filter(|_| status.stopped)
        };
        if let Some(words) = kept() {
            return Ok(stream::iter([words.read(&request).await]).boxed());
        }
        let log = Box::pin(
            open_log(
                &self.remote.patient,
                &*self.live_pod(&request.uid)?,
                &request,
            )
            .await?,
        );
        let chunks = stream::try_unfold(log, async |mut log| {
            let mut chunk = vec![0; 32 << 10];
            let length = log.read(&mut chunk).await.map_err(broken)?;
            chunk.truncate(length);
            Ok((length > 0).then_some((chunk, log)))
        });
        Ok(chunks.boxed())
    }

    async fn exec(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        self.process("exec", start, input).await
    }

    async fn attach(
        &self,
        start: ProcessStart,
        input: Incoming<Input>,
    ) -> Result<Outgoing<Output>, Status> {
        self.process("attach", start, input).await
    }

    async fn port_forward(
        &self,
        uid: String,
        port: u16,
        input: Incoming<Vec<u8>>,
    ) -> Result<Outgoing<Vec<u8>>, Status> {
        let (path, headers) = (
            path(&*self.live_pod(&uid)?, "portforward", &[]),
            [("port", port.to_string()), ("requestid", "0".to_owned())],
        );
        let input = input
            .map(|data| Some(data.into()))
            .chain(stream::iter([None]))
            .map(|data| ("data", data));
        let frames = tunnel::open(
            &self.remote.patient,
            &path,
            "portforward.k8s.io",
            &["error", "data"],
            &headers,
            input.boxed(),
        )
        .await?;
        let output = frames.try_filter_map(|(kind, data)| {
            ready(match kind {
                "data" => Ok(Some(data.into())),
                _ if data.is_empty() => Ok(None),
                _ => Err(Status::unavailable(format!(
                    "the remote cluster: {}",
                    String::from_utf8_lossy(&data)
                ))),
            })
        });
        Ok(output.boxed())
    }

    async fn stats(&self, node: &str) -> Result<StatsResponse, Status> {
        self.measure(node).await
    }
}
