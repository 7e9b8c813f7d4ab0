//! The least that any contender has to do: watch a node's pods, patch each status once, and confirm each deletion.

use std::{collections::HashSet, sync::Arc};

use farnode_kube::{
    Bucket,
    client::Cluster,
    watch::{self, Event, WatchTarget},
};
use serde_json::json;
use tokio::sync::Semaphore;

use crate::stage::{Seen, send};

pub async fn run(node: &str) {
    let cluster = Cluster::from_file(std::env::var("KUBECONFIG").unwrap().as_ref())
        .await
        .unwrap();
    let client = cluster.client(Bucket::per_second(500, 1000)).unwrap();
    let workers = Arc::new(Semaphore::new(50));
    let target = WatchTarget {
        path: "/api/v1/pods".to_owned(),
        labels: None,
        fields: Some(format!("spec.nodeName={node}")),
    };
    let mut done = HashSet::new();
    watch::follow(&client, &target, |event: Event<Seen>| {
        let Event::Applied(Seen { metadata, .. }) = event else { return };
        let path = format!("/api/v1/namespaces/default/pods/{}", metadata.name);
        let deleted = metadata.deletion_timestamp.is_some();
        if !done.insert((metadata.name, deleted)) {
            return;
        }
        let client = client.clone();
        let workers = workers.clone();
        let now = farnode_rules::meta::api_time(jiff::Timestamp::now());
        tokio::spawn(async move {
            let _turn = workers.acquire().await;
            let conditions = ["PodScheduled", "Initialized", "ContainersReady", "Ready"].map(|kind| json!({"type": kind, "status": "True", "lastTransitionTime": now}));
            let container = json!({"name": "main", "image": "none", "imageID": "", "ready": true, "restartCount": 0, "state": {"running": {"startedAt": now}}});
            let status = json!({"phase": "Running", "podIP": "198.18.0.1", "startTime": now, "conditions": conditions, "containerStatuses": [container]});
            match deleted {
                true => send(&client, "DELETE", &path, json!({"gracePeriodSeconds": 0})).await,
                false => send(&client, "PATCH", &format!("{path}/status"), json!({"status": status})).await,
            };
        });
    })
    .await;
}
