//! Reads and edits a claim at the API server.

use farnode_kube::{ApiError, answers, patch};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::{Api, Client, api::PatchParams};

use crate::core::claim::VolumeClaim;

/// Writes a change. It fails with 409 if the claim has changed since it was read.
pub async fn edit(
    client: &Client,
    claim: &VolumeClaim,
    change: impl FnOnce(&mut PersistentVolumeClaim),
) -> Result<(), ApiError> {
    let mut changed = claim.object.clone();
    change(&mut changed);
    if let Some(patch) = patch::between(&claim.object.metadata, &claim.object, &changed) {
        let params = PatchParams::default();
        answers::patch(&api(client, claim), &claim.key.name, &params, &patch).await?;
    }
    Ok(())
}

/// The claim as it is now. `None` if it is gone, even if another has taken its name.
pub async fn read_again(
    client: &Client,
    claim: &VolumeClaim,
) -> Result<Option<VolumeClaim>, ApiError> {
    let live = answers::get_opt(&api(client, claim), &claim.key.name).await?;
    let live = live.map(VolumeClaim::new);
    Ok(live.filter(|live| live.key == claim.key))
}

fn api(client: &Client, claim: &VolumeClaim) -> Api<PersistentVolumeClaim> {
    Api::namespaced(client.clone(), &claim.key.namespace)
}
