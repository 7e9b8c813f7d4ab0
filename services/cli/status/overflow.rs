//! What each namespace has overflowed, against its limit.

use farnode_core::{keys, text::one_line};
use farnode_kube::answers;
use farnode_taint::summarize_overflow;
use kube::{Api, Client, api::ListParams};

use super::installation::Installation;
use crate::{cluster, output::table};

/// `None` if no namespace uses overflow. Lacking the right to list Namespaces fails only this part.
pub async fn section(client: &Client, installation: &Installation) -> Option<String> {
    let listed = match &installation.namespaces_error {
        Some(error) => Err(error.clone()),
        None => cluster::list(client, keys::OVERFLOWED, "").await,
    };
    let events = Api::namespaced(client.clone(), "default");
    let of_mistakes = ListParams::default().fields("reason=InvalidOverflow");
    let events = answers::list(&events, &of_mistakes)
        .await
        .unwrap_or_default();
    let summaries = match listed {
        Ok(pods) => summarize_overflow(&installation.overflow_namespaces, &pods, &events),
        Err(error) => return Some(format!("Overflow is not shown: {error}")),
    };
    if summaries.is_empty() {
        return None;
    }
    let rows = summaries
        .into_iter()
        .map(|summary| [summary.namespace, summary.usage, one_line(&summary.notes)]);
    Some(table(["NAMESPACE", "OVERFLOWED", "SETTINGS"], rows))
}
