//! The streaming subresources of a remote pod: its logs, its processes and its ports.

use farnode_proto::{
    provider::{
        LogsRequest, ProcessStart, process_input::Kind as Input, process_output::Kind as Output,
    },
    time::to_timestamp,
};
use farnode_provider_kit::{
    Status,
    streams::{Incoming, Outgoing},
};
use farnode_rules::raw::RawObject;
use futures::{AsyncBufRead, StreamExt, TryStreamExt, future::ready, stream};
use kube::Client;
use serde_json::{Value, json};

use super::{
    errors::{broken_stream, stream_status},
    kind::RemoteKind,
    tunnel::{self, TunnelChannel, TunnelInput, TunnelRequest},
};
use crate::translate::{json::items, origin::RemoteName};

/// The two ways to reach a process in a container.
#[derive(Clone, Copy, PartialEq)]
pub enum ProcessSubresource {
    Exec,
    Attach,
}

pub async fn open_log(
    client: &Client,
    pod: &RawObject,
    request: &LogsRequest,
) -> Result<impl AsyncBufRead + Unpin + use<>, Status> {
    let mut query = vec![
        ("follow", request.follow.to_string()),
        ("previous", request.previous.to_string()),
        ("timestamps", request.timestamps.to_string()),
        ("container", request.container.clone()),
    ];
    if let Some(lines) = request.tail_lines {
        query.push(("tailLines", lines.min(i64::MAX as u64).to_string()));
    }
    if let Some(time) = to_timestamp(request.since) {
        query.push(("sinceTime", time.to_string()));
    }

    let request = http::Request::get(path(pod, "log", &query))
        .body(Vec::new())
        .map_err(broken_stream)?;
    match client.request_stream(request).await {
        Ok(log) => Ok(Box::pin(log)),
        Err(error) => Err(stream_status(error.into())),
    }
}

/// The output ends with the exit code or an error. An attach may also end with neither.
pub async fn open_process(
    client: &Client,
    pod: &RawObject,
    subresource: ProcessSubresource,
    start: ProcessStart,
    input: Incoming<Input>,
) -> Result<Outgoing<Output>, Status> {
    let request = process_request(pod, subresource, start);
    let input = input
        .filter_map(|input| ready(process_input(input)))
        .chain(stream::iter([TunnelInput::Close(TunnelChannel::Stdin)]));
    let frames = tunnel::open(client, request, input.boxed()).await?;

    let output = frames.try_filter_map(move |(channel, data)| {
        ready(match channel {
            TunnelChannel::Stdout => Ok(Some(Output::Stdout(data.into()))),
            TunnelChannel::Stderr => Ok(Some(Output::Stderr(data.into()))),
            _ => process_end(subresource, &data),
        })
    });
    Ok(output.boxed())
}

pub async fn open_port(
    client: &Client,
    pod: &RawObject,
    port: u16,
    input: Incoming<Vec<u8>>,
) -> Result<Outgoing<Vec<u8>>, Status> {
    let request = TunnelRequest {
        path: path(pod, "portforward", &[]),
        protocol: "portforward.k8s.io",
        channels: vec![TunnelChannel::Error, TunnelChannel::Data],
        headers: vec![("port", port.to_string()), ("requestid", "0".to_owned())],
    };
    let input = input
        .map(|data| TunnelInput::Send(TunnelChannel::Data, data.into()))
        .chain(stream::iter([TunnelInput::Close(TunnelChannel::Data)]));
    let frames = tunnel::open(client, request, input.boxed()).await?;

    let output = frames.try_filter_map(|(channel, data)| {
        ready(match channel {
            TunnelChannel::Data => Ok(Some(data.into())),
            _ if data.is_empty() => Ok(None),
            _ => {
                let error = String::from_utf8_lossy(&data);
                Err(Status::unavailable(format!("the remote cluster: {error}")))
            }
        })
    });
    Ok(output.boxed())
}

fn path(pod: &RawObject, subresource: &str, query: &[(&str, String)]) -> String {
    let pod = RemoteKind::Pod.object_path(&RemoteName::of(pod));
    let query = form_urlencoded::Serializer::new(String::new())
        .extend_pairs(query)
        .finish();
    format!("{pod}/{subresource}?{query}")
}

fn process_request(
    pod: &RawObject,
    subresource: ProcessSubresource,
    start: ProcessStart,
) -> TunnelRequest {
    // A terminal merges stderr into stdout.
    let has_stderr = !start.tty;
    let mut channels = vec![TunnelChannel::Error];
    if start.stdin {
        channels.push(TunnelChannel::Stdin);
    }
    channels.push(TunnelChannel::Stdout);
    if has_stderr {
        channels.push(TunnelChannel::Stderr);
    }
    if start.tty {
        channels.push(TunnelChannel::Resize);
    }

    let mut query: Vec<_> = start
        .command
        .into_iter()
        .map(|word| ("command", word))
        .collect();
    query.extend([
        ("stdin", start.stdin.to_string()),
        ("stdout", true.to_string()),
        ("stderr", has_stderr.to_string()),
        ("tty", start.tty.to_string()),
        ("container", start.container),
    ]);
    let subresource = match subresource {
        ProcessSubresource::Exec => "exec",
        ProcessSubresource::Attach => "attach",
    };
    TunnelRequest {
        path: path(pod, subresource, &query),
        protocol: "v4.channel.k8s.io",
        channels,
        headers: Vec::new(),
    }
}

fn process_input(input: Input) -> Option<TunnelInput> {
    match input {
        Input::Stdin(data) => Some(TunnelInput::Send(TunnelChannel::Stdin, data.into())),
        Input::CloseStdin(_) => Some(TunnelInput::Close(TunnelChannel::Stdin)),
        Input::Resize(size) => {
            let size = json!({"Width": size.width, "Height": size.height}).to_string();
            Some(TunnelInput::Send(TunnelChannel::Resize, size.into()))
        }
        Input::Start(_) => None,
    }
}

/// Reads the error channel, on which a kubelet ends a process's session with a Kubernetes Status.
fn process_end(subresource: ProcessSubresource, json: &[u8]) -> Result<Option<Output>, Status> {
    let Ok(status) = serde_json::from_slice::<Value>(json) else {
        return match subresource {
            ProcessSubresource::Attach => Ok(None),
            ProcessSubresource::Exec => Err(Status::unavailable(
                "the connection to the remote cluster was lost",
            )),
        };
    };
    let exit_code = items(&status["details"]["causes"])
        .filter(|cause| cause["reason"] == "ExitCode")
        .find_map(|cause| cause["message"].as_str()?.parse().ok());
    match exit_code {
        Some(code) => Ok(Some(Output::ExitCode(code))),
        None if status["status"] == "Success" => Ok(Some(Output::ExitCode(0))),
        None => {
            let message = status["message"].as_str().unwrap_or("the command failed");
            Err(Status::unknown(format!("the remote cluster: {message}")))
        }
    }
}
