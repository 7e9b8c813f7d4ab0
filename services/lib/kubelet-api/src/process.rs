//! `/exec` and `/attach`

use std::collections::HashMap;

use axum::response::Response;
use farnode_clients::{Requests, provider::Provider};
use farnode_proto::provider::{
    AttachRequest, Capability, ExecRequest, ProcessStart, TerminalSize,
    process_input::Kind as Input, process_output::Kind as Output,
};
use futures::{StreamExt, TryStreamExt, stream};
use serde::Deserialize;
use serde_json::json;
use tokio::{sync::mpsc, time::timeout};
use tonic::Status;

use crate::{
    routes::{Query, Refusal, Upstream},
    spdy::{Reader, Stream, Writer},
    upgrade::{STREAM_CREATION_TIMEOUT, Upgrade},
};

/// Over SPDY, 5 is the same as 4. Version 3 added resizing, and 4 the result as JSON.
const PROTOCOLS: &[&str] = &[
    "v5.channel.k8s.io",
    "v4.channel.k8s.io",
    "v3.channel.k8s.io",
    "v2.channel.k8s.io",
];

/// The most that is kept of one message about the terminal's size.
const MAX_RESIZE_BYTES: usize = 1024;

pub async fn serve(
    upgrade: Upgrade,
    provider: Provider,
    uid: String,
    container: &str,
    query: &Query,
    is_exec: bool,
) -> Result<Response, Refusal> {
    let [stdin, stdout, stderr, tty] =
        ["input", "output", "error", "tty"].map(|name| query.is_set(name));
    let start = ProcessStart {
        uid,
        container: container.to_owned(),
        command: query.all("command").map(str::to_owned).collect(),
        stdin,
        tty,
    };
    if !(stdin || stdout || stderr) {
        return Err(Refusal::bad(
            "at least one of input, output and error must be set",
        ));
    } else if is_exec && start.command.is_empty() {
        return Err(Refusal::bad("exec needs a command"));
    }
    let upstream = Upstream::open(
        provider,
        if is_exec {
            Capability::Exec
        } else {
            Capability::Attach
        },
    )
    .await?;
    upgrade.accept(PROTOCOLS, move |protocol, streams| async move {
        let expected = [
            ("error", true),
            ("stdin", stdin),
            ("stdout", stdout),
            ("stderr", stderr && !tty),
            ("resize", tty && protocol >= "v3"),
        ];
        let expected: Vec<_> = expected
            .into_iter()
            .filter(|(_, wanted)| *wanted)
            .map(|(kind, _)| kind)
            .collect();
        let Ok(Some((mut readers, writers))) =
            timeout(STREAM_CREATION_TIMEOUT, gather(streams, &expected)).await
        else {
            return;
        };
        let inputs = inputs(start, readers.remove("stdin"), readers.remove("resize"));
        drop(readers);

        let result = relay(&upstream, is_exec, inputs, &writers)
            .await
            .map_err(|status| upstream.refusal(&status).1);
        // Clients read the result only once the output has ended.
        for (_, writer) in writers.iter().filter(|(kind, _)| **kind != "error") {
            writer.close().await;
        }
        writers["error"]
            .write(verdict(result, protocol >= "v4"))
            .await;
        writers["error"].close().await;
    })
}

type Halves<T> = HashMap<&'static str, T>;

async fn gather(
    mut streams: mpsc::Receiver<Stream>,
    expected: &[&'static str],
) -> Option<(Halves<Reader>, Halves<Writer>)> {
    let (mut readers, mut writers) = (Halves::new(), Halves::new());
    while writers.len() < expected.len() {
        let stream = streams.recv().await?;
        if let Some(kind) = expected
            .iter()
            .find(|kind| stream.header("streamtype") == Some(kind))
        {
            readers.insert(kind, stream.reader);
            writers.insert(kind, stream.writer);
        }
    }
    Some((readers, writers))
}

fn inputs(start: ProcessStart, stdin: Option<Reader>, resize: Option<Reader>) -> Requests<Input> {
    let typed = |reader: Reader| {
        reader
            .into_stream()
            .map(|data| Input::Stdin(data.into()))
            .chain(stream::iter([Input::CloseStdin(true)]))
    };
    let mut partial = Vec::new();
    let resized = stream::iter(resize)
        .flat_map(Reader::into_stream)
        .flat_map(move |data| stream::iter(newest_size(&mut partial, &data).map(Input::Resize)));
    Requests(
        stream::iter([Input::Start(start)])
            .chain(stream::select(resized, stream::iter(stdin).flat_map(typed)))
            .boxed(),
    )
}

/// Sizes come as JSON objects in a row, cut anywhere.
fn newest_size(partial: &mut Vec<u8>, data: &[u8]) -> Option<TerminalSize> {
    #[derive(Deserialize)]
    #[serde(rename_all = "PascalCase")]
    struct Size {
        width: u32,
        height: u32,
    }
    partial.extend_from_slice(data);
    let mut sizes = serde_json::Deserializer::from_slice(partial).into_iter::<Size>();
    let newest = sizes.by_ref().map_while(Result::ok).last();
    let read = sizes.byte_offset();
    partial.drain(
        ..if partial.len() - read > MAX_RESIZE_BYTES {
            partial.len()
        } else {
            read
        },
    );
    newest.map(|Size { width, height }| TerminalSize { width, height })
}

/// Returns the exit code.
async fn relay(
    upstream: &Upstream,
    is_exec: bool,
    inputs: Requests<Input>,
    writers: &Halves<Writer>,
) -> Result<i32, Status> {
    let mut client = upstream.session.streams();
    let mut outputs = match is_exec {
        true => client
            .exec(Requests(
                inputs
                    .0
                    .map(|kind| ExecRequest { input: kind.into() })
                    .boxed(),
            ))
            .await?
            .into_inner()
            .map_ok(|response| response.output)
            .boxed(),
        false => client
            .attach(Requests(
                inputs
                    .0
                    .map(|kind| AttachRequest { input: kind.into() })
                    .boxed(),
            ))
            .await?
            .into_inner()
            .map_ok(|response| response.output)
            .boxed(),
    };
    while let Some(output) = outputs.try_next().await? {
        let (kind, data) = match output.and_then(|output| output.kind) {
            Some(Output::Stdout(data)) => ("stdout", data),
            Some(Output::Stderr(data)) => ("stderr", data),
            Some(Output::ExitCode(code)) => return Ok(code),
            None => continue,
        };
        if let Some(writer) = writers.get(kind) {
            writer.write(data).await;
        }
    }
    if is_exec {
        Err(Status::unknown("the command's exit code never came"))
    } else {
        Ok(0)
    }
}

/// What goes on the error stream.
fn verdict(result: Result<i32, String>, as_json: bool) -> String {
    let failure = |reason, message: &str| json!({"metadata": {}, "status": "Failure", "reason": reason, "message": message});
    let status = match result {
        Ok(0) => json!({"metadata": {}, "status": "Success"}),
        Ok(code) => {
            // Clients take nothing but a byte.
            let code = u8::try_from(code).unwrap_or(255);
            let mut status = failure(
                "NonZeroExitCode",
                &format!("command terminated with non-zero exit code: {code}"),
            );
            status["details"] =
                json!({"causes": [{"reason": "ExitCode", "message": code.to_string()}]});
            status
        }
        Err(message) => {
            let mut status = failure("InternalError", &message);
            status["code"] = json!(500);
            status
        }
    };
    if as_json {
        status.to_string()
    } else {
        status["message"].as_str().unwrap_or_default().to_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_found_wherever_the_stream_is_cut() {
        let mut partial = Vec::new();
        let pieces = [
            r#"{"Width":1,"Height":2}{"Width":3,"Height":4}{"Wid"#,
            r#"th":5,"Hei"#,
            "ght\":6}\n",
            &"x".repeat(2000),
            r#"{"Width":7,"Height":8}"#,
        ];
        assert_eq!(
            pieces.map(|piece| newest_size(&mut partial, piece.as_bytes()).map(|size| size.width)),
            [Some(3), None, Some(5), None, Some(7)]
        );
    }

    #[test]
    fn older_protocols_get_the_result_as_text() {
        assert_eq!(
            [Ok(0), Ok(-1), Err("no".into())].map(|result| verdict(result, false)),
            ["", "command terminated with non-zero exit code: 255", "no"]
        );
    }
}
