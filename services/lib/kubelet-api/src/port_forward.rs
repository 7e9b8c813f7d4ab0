//! Serves `/portForward`.
//!
//! For each TCP connection that it forwards, the client opens two streams with one request ID: one
//! for the data, and one on which it is told of an error.

use std::{collections::HashMap, sync::Arc};

use axum::response::Response;
use farnode_clients::Requests;
use farnode_proto::provider::{Capability, PortForwardRequest};
use farnode_spdy::{SpdyReader, SpdyStream, SpdyWriter};
use futures::{StreamExt, stream};
use tokio::{sync::mpsc, task::JoinSet, time::Instant};
use tonic::Status;

use crate::{
    response::ErrorResponse,
    upgrade::{STREAM_CREATION_TIMEOUT, Upgrade},
    upstream::{Upstream, UpstreamPod},
};

pub async fn serve(upgrade: Upgrade, pod: UpstreamPod) -> Result<Response, ErrorResponse> {
    // This connection is only a check, so that a provider that cannot forward fails the request.
    Upstream::open(pod.provider.clone(), Capability::PortForward).await?;
    upgrade.accept(&["portforward.k8s.io"], move |_, streams| {
        pair_streams(streams, Arc::new(pod))
    })
}

/// A stream whose partner has not been opened yet.
struct UnpairedStream {
    stream: SpdyStream,
    opened_at: Instant,
}

/// Forwards a connection for each pair of streams.
async fn pair_streams(mut streams: mpsc::Receiver<SpdyStream>, pod: Arc<UpstreamPod>) {
    let mut unpaired = HashMap::<String, UnpairedStream>::new();
    let mut connections = JoinSet::new();
    let mut expiry_checks = tokio::time::interval(STREAM_CREATION_TIMEOUT);
    loop {
        let opened = tokio::select! {
            opened = streams.recv() => opened,
            Some(_) = connections.join_next() => continue,
            _ = expiry_checks.tick() => {
                unpaired.retain(|_, first| first.opened_at.elapsed() < STREAM_CREATION_TIMEOUT);
                continue;
            }
        };
        let Some(stream) = opened else {
            return;
        };

        let id = request_id(&stream);
        let Some(first) = unpaired.remove(&id) else {
            let opened_at = Instant::now();
            unpaired.insert(id, UnpairedStream { stream, opened_at });
            continue;
        };
        if is_data(&stream) {
            connections.spawn(forward(pod.clone(), stream, first.stream.writer));
        } else {
            connections.spawn(forward(pod.clone(), first.stream, stream.writer));
        }
    }
}

fn is_data(stream: &SpdyStream) -> bool {
    stream.header("streamtype") == Some("data")
}

fn request_id(stream: &SpdyStream) -> String {
    match stream.header("requestid") {
        Some(id) => id.to_owned(),
        // Old clients send no request ID. They open the data stream right after the error stream,
        // and a client's stream IDs go up by two, so the error stream's ID can stand for both.
        None if is_data(stream) => stream.id.saturating_sub(2).to_string(),
        None => stream.id.to_string(),
    }
}

/// Forwards one connection until the provider ends it, or the client resets its data stream.
async fn forward(pod: Arc<UpstreamPod>, data: SpdyStream, errors: SpdyWriter) {
    // A missing or invalid port becomes 0, which the provider refuses.
    let port = data.header("port").and_then(|port| port.parse().ok());
    let port: u16 = port.unwrap_or_default();

    let SpdyStream { reader, writer, .. } = data;
    tokio::select! {
        result = connect_and_relay(&pod, port, reader, &writer) => {
            if let Err(error) = result {
                errors.write(error.message).await;
            }
        }
        () = writer.reset() => {}
    }
    writer.close().await;
    errors.close().await;
}

/// Each forwarded connection has its own connection to the provider, so that one which the pod
/// reads slowly holds up no other there.
async fn connect_and_relay(
    pod: &UpstreamPod,
    port: u16,
    reader: SpdyReader,
    writer: &SpdyWriter,
) -> Result<(), ErrorResponse> {
    let upstream = Upstream::open(pod.provider.clone(), Capability::PortForward).await?;
    let first = PortForwardRequest {
        uid: pod.uid.clone(),
        port: port.into(),
        data: Vec::new(),
    };
    let rest = reader.into_stream().map(|data| PortForwardRequest {
        data: data.into(),
        ..Default::default()
    });
    let requests = Requests(stream::iter([first]).chain(rest).boxed());
    relay(&upstream, requests, writer)
        .await
        .map_err(|status| upstream.error_response(&status))
}

async fn relay(
    upstream: &Upstream,
    requests: Requests<PortForwardRequest>,
    writer: &SpdyWriter,
) -> Result<(), Status> {
    let mut client = upstream.session.streams();
    let mut responses = client.port_forward(requests).await?.into_inner();
    while let Some(response) = responses.message().await? {
        writer.write(response.data).await;
    }
    Ok(())
}
