//! `farnode status`: why a node or a pod is not working, from the API server alone.

mod overview;
mod pod;

use anyhow::Context;
use farnode_kube::{ApiError, KubeArgs, keys, names::is_dns_subdomain};
use farnode_server::text::{one_line, say};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::Api;

use crate::cluster::{self, Leader};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    subject: Option<Subject>,

    #[command(flatten)]
    kube: KubeArgs,
}

#[derive(clap::Subcommand)]
enum Subject {
    /// Name the hop that holds one pod: the scheduler, sync, the provider or the remote
    Pod {
        #[arg(value_name = "NAMESPACE/NAME", value_parser = pod_name)]
        pod: (String, String),
    },
}

fn pod_name(text: &str) -> Result<(String, String), &'static str> {
    let text = text.trim().to_lowercase();
    let parts = text
        .split_once('/')
        .filter(|(namespace, name)| is_dns_subdomain(namespace) && is_dns_subdomain(name));
    parts
        .map(|(namespace, name)| (namespace.into(), name.into()))
        .ok_or("expected NAMESPACE/NAME, such as default/web-0")
}

/// Our part of the cluster.
#[derive(Default)]
struct Farnode {
    nodes: Vec<Node>,
    leaders: Vec<Leader>,
}

pub async fn run(args: Args) -> anyhow::Result<()> {
    let client = cluster::connect(&args.kube).await?;
    let read = async {
        tokio::try_join!(
            cluster::list(&client, keys::PROVIDER, ""),
            cluster::leaders(&client)
        )
    };
    let (nodes, leaders) = read.await.context("cannot read the cluster")?;
    let farnode = Farnode { nodes, leaders };
    match args.subject {
        Some(Subject::Pod {
            pod: (namespace, name),
        }) => {
            let pod = Api::<Pod>::namespaced(client, &namespace)
                .get(&name)
                .await
                .map_err(ApiError::from)?;
            let (hop, why) = pod::diagnose(&pod, &farnode);
            let node = pod
                .spec
                .as_ref()
                .and_then(|spec| spec.node_name.as_deref())
                .unwrap_or("none yet");
            let phase = pod
                .status
                .as_ref()
                .and_then(|status| status.phase.as_deref())
                .unwrap_or("Pending");
            say(format_args!(
                "Pod:      {namespace}/{name}\nPhase:    {phase}\nNode:     {node}"
            ));
            say(format_args!(
                "Held by:  {hop}\nWhy:      {}",
                one_line(&why)
            ));
        }
        None => {
            let heartbeats = cluster::list(
                &client,
                keys::PROVIDER,
                "metadata.namespace=kube-node-lease",
            );
            let (heartbeats, pending) = tokio::try_join!(
                heartbeats,
                cluster::list(&client, "", "status.phase=Pending")
            )?;
            say(overview::render(&farnode, &heartbeats, &pending));
        }
    }
    Ok(())
}
