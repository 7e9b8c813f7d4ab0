//! Binds a claim of our StorageClass to a placeholder volume, once the scheduler has chosen one of our nodes for it.

use std::{sync::Arc, time::Duration};

use farnode_kube::{ApiError, events, keys, queue::Next};
use farnode_proto::provider::Capability;
use k8s_openapi::api::{core::v1::PersistentVolume, storage::v1::StorageClass};
use kube::{Api, ResourceExt, api::PostParams};
use serde_json::{Value, json};

use super::{Claim, Name};
use crate::{mirror::Mirror, reconcile::Shared};

const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";

/// The wait for a node, or its provider, to become known.
const RECHECK: Duration = Duration::from_secs(2);

pub async fn reconcile(
    shared: Arc<Shared>,
    mirrors: Arc<[Arc<Mirror>]>,
    (namespace, name): Name,
) -> Next {
    let Some(claim) = shared.claims.get(&namespace, &name).flatten() else {
        return Next::Rest;
    };
    bind(&shared, &mirrors, &claim)
        .await
        .unwrap_or_else(|error| {
            if !error.is(409) {
                shared.events.warning(
                    events::about(&claim.object),
                    "ProvisioningFailed",
                    &error.message,
                );
            }
            Next::Retry
        })
}

async fn bind(shared: &Shared, mirrors: &[Arc<Mirror>], claim: &Claim) -> Result<Next, ApiError> {
    let (notes, spec, client) = (
        claim.object.annotations(),
        claim.object.spec.clone().unwrap_or_default(),
        &shared.client,
    );
    let ours = notes
        .get("volume.kubernetes.io/storage-provisioner")
        .is_some_and(|name| name == keys::PROVISIONER);
    let Some(node) = notes
        .get(SELECTED_NODE)
        .filter(|_| ours && claim.volume().is_none() && !claim.is_deleted())
    else {
        return Ok(Next::Rest);
    };
    let provider = shared.world.provider_of(node);
    let mirror = mirrors
        .iter()
        .find(|mirror| Some(&mirror.provider) == provider.as_ref());
    let Some((provider, able)) =
        mirror.and_then(|mirror| Some((&mirror.provider, mirror.can(Capability::Claims)?)))
    else {
        return Ok(Next::After(RECHECK));
    };
    let objection = if !able {
        Some(format!(
            "provider {provider} of the node {node} does not support claims"
        ))
    } else {
        let prefilled =
            spec.data_source.is_some() || spec.data_source_ref.is_some() || spec.selector.is_some();
        prefilled
            .then(|| "a claim with a data source or a selector is not supported: it would get an empty disk".to_owned())
    };
    if let Some(why) = objection {
        shared
            .events
            .warning(events::about(&claim.object), "ProvisioningFailed", &why);
        // This is how a provisioner tells the scheduler, which tells the pod.
        claim
            .edit(client, |claim| {
                drop(claim.annotations_mut().remove(SELECTED_NODE))
            })
            .await?;
        return Ok(Next::Rest);
    }

    if claim.provider() != Some(provider)
        || !claim
            .object
            .finalizers()
            .iter()
            .any(|held| held == keys::CLAIM_FINALIZER)
    {
        let hold = claim.edit(client, |claim| {
            claim
                .labels_mut()
                .insert(keys::PROVIDER.to_owned(), provider.to_string());
            // One from a copied manifest is about other storage.
            claim.annotations_mut().remove(keys::CLAIM_STATE);
            claim
                .finalizers_mut()
                .retain(|held| held != keys::CLAIM_FINALIZER);
            claim
                .finalizers_mut()
                .push(keys::CLAIM_FINALIZER.to_owned());
        });
        return hold.await.map(|()| Next::Rest);
    }
    let class = Api::<StorageClass>::all(client.clone())
        .get(&spec.storage_class_name.unwrap_or_default())
        .await?;
    let volume = serde_json::from_value(placeholder(claim, provider, node, class.reclaim_policy))?;
    match Api::<PersistentVolume>::all(client.clone())
        .create(&PostParams::default(), &volume)
        .await
        .map_err(ApiError::from)
    {
        Err(error) if !error.is(409) => Err(error),
        _ => Ok(Next::Rest),
    }
}

/// No driver has its source's name, so no real node can mount it.
fn placeholder(claim: &Claim, provider: &str, node: &str, reclaim_policy: Option<String>) -> Value {
    let (spec, key) = (json!(claim.object.spec), &claim.key);
    let pinned = json!({"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [node]}]});
    json!({
        "metadata": {
            "name": claim.placeholder(),
            "labels": {keys::PROVIDER: provider},
            "annotations": {"pv.kubernetes.io/provisioned-by": keys::PROVISIONER},
        },
        "spec": {
            "accessModes": spec["accessModes"],
            "capacity": spec["resources"]["requests"],
            "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": key.namespace, "name": key.name, "uid": key.uid},
            "csi": {"driver": "placeholder.farnode.dev", "volumeHandle": key.uid},
            "nodeAffinity": {"required": {"nodeSelectorTerms": [pinned]}},
            "persistentVolumeReclaimPolicy": reclaim_policy,
            "storageClassName": spec["storageClassName"],
            "volumeMode": spec["volumeMode"],
        },
    })
}
