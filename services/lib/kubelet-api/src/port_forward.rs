//! `/portForward`

use std::{collections::HashMap, sync::Arc};

use axum::response::Response;
use farnode_clients::{Requests, provider::Provider};
use farnode_proto::provider::{Capability, PortForwardRequest};
use futures::{StreamExt, stream};
use tokio::{sync::mpsc, task::JoinSet, time::Instant};

use crate::{
    routes::{Refusal, Upstream},
    spdy::{Reader, Stream, Writer},
    upgrade::{STREAM_CREATION_TIMEOUT, Upgrade},
};

pub async fn serve(upgrade: Upgrade, provider: Provider, uid: String) -> Result<Response, Refusal> {
    Upstream::open(provider.clone(), Capability::PortForward).await?;
    upgrade.accept(&["portforward.k8s.io"], move |_, streams| {
        pair_up(streams, Arc::new((provider, uid)))
    })
}

/// Each forwarded connection is an error stream and a data stream with the same request ID.
async fn pair_up(mut streams: mpsc::Receiver<Stream>, pod: Arc<(Provider, String)>) {
    let (mut single, mut connections) =
        (HashMap::<String, (Instant, Stream)>::new(), JoinSet::new());
    let mut sweeps = tokio::time::interval(STREAM_CREATION_TIMEOUT);
    loop {
        let stream = tokio::select! {
            stream = streams.recv() => if let Some(stream) = stream { stream } else { return },
            Some(_) = connections.join_next() => continue,
            _ = sweeps.tick() => {
                single.retain(|_, (opened, _)| opened.elapsed() < STREAM_CREATION_TIMEOUT);
                continue;
            }
        };
        let is_data = stream.header("streamtype") == Some("data");
        // Old clients send no ID, and open the two in a row.
        let id = stream.header("requestid").map_or_else(
            || {
                stream
                    .id
                    .saturating_sub(if is_data { 2 } else { 0 })
                    .to_string()
            },
            str::to_owned,
        );
        match single.remove(&id) {
            None => _ = single.insert(id, (Instant::now(), stream)),
            Some((_, other)) => {
                let (data, errors) = if is_data {
                    (stream, other)
                } else {
                    (other, stream)
                };
                connections.spawn(connection(pod.clone(), data, errors.writer));
            }
        }
    }
}

async fn connection(pod: Arc<(Provider, String)>, data: Stream, errors: Writer) {
    let port = data
        .header("port")
        .and_then(|port| port.parse::<u16>().ok())
        .unwrap_or_default();
    let Stream { reader, writer, .. } = data;
    tokio::select! {
        result = forward(&pod, port, reader, &writer) => if let Err(Refusal(_, message)) = result {
            errors.write(message).await;
        },
        () = writer.reset() => {}
    }
    writer.close().await;
    errors.close().await;
}

/// On a connection of its own to the provider, so that one which is read slowly holds up no other there.
async fn forward(
    (provider, uid): &(Provider, String),
    port: u16,
    reader: Reader,
    writer: &Writer,
) -> Result<(), Refusal> {
    let upstream = Upstream::open(provider.clone(), Capability::PortForward).await?;
    let first = PortForwardRequest {
        uid: uid.clone(),
        port: port.into(),
        data: Vec::new(),
    };
    let requests =
        stream::iter([first]).chain(reader.into_stream().map(|data| PortForwardRequest {
            data: data.into(),
            ..Default::default()
        }));
    let relayed = async {
        let mut responses = upstream
            .session
            .streams()
            .port_forward(Requests(requests.boxed()))
            .await?
            .into_inner();
        while let Some(response) = responses.message().await? {
            writer.write(response.data).await;
        }
        Ok(())
    };
    relayed.await.map_err(|status| upstream.refusal(&status))
}
