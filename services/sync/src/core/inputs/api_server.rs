//! Where a pod that runs in another cluster reaches our API server.

use farnode_proto::provider::Capability;

use super::{context::PodContext, findings::Findings, known::Known};

/// Whether the address has to be looked up among the cluster's Services.
pub fn needs_services(context: &PodContext) -> bool {
    let routed = &context.settings.routed_providers;
    is_elsewhere(context) && routed.contains(&context.node.provider)
}

/// `HOST:PORT`, or empty for a pod that learns it from its service links.
pub fn resolve(context: &PodContext, known: &Known, findings: &mut Findings) -> String {
    if !is_elsewhere(context) {
        return String::new();
    }
    if needs_services(context) {
        findings.is_loading |= known.services.is_none();
        if let Some(address) = service_address(known) {
            return address;
        }
    }
    context.settings.outside_api_server.clone()
}

/// Such a provider runs the pod in another cluster, whose kubelets name their own API server.
fn is_elsewhere(context: &PodContext) -> bool {
    context.can(Capability::OwnEnvironment) && context.can(Capability::Tokens)
}

fn service_address(known: &Known) -> Option<String> {
    let name = ("default".to_owned(), "kubernetes".to_owned());
    let service = known.services.as_ref()?.get(&name)?;
    let port = service.ports.first()?.number;
    Some(format!("{}:{port}", service.host()))
}
