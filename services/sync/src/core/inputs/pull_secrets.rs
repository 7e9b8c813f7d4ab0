//! A pod's credentials for image registries.

use farnode_proto::{
    object::Kind,
    provider::{Capability, ImagePullSecret},
};

use super::{
    budget::{InputBudget, OverBudget},
    context::PodContext,
    findings::{Findings, Gap},
    known::{Known, SourceRef},
};

const REASON: &str = "FailedToRetrieveImagePullSecret";

/// The Secrets that the pod names, if its provider wants them.
pub fn sources<'a>(context: &PodContext<'a>) -> Vec<SourceRef<'a>> {
    if !context.can(Capability::ImagePullSecrets) {
        return Vec::new();
    }
    let named = context.spec.image_pull_secrets.iter().flatten();
    named
        .filter(|secret| !secret.name.is_empty())
        .map(|secret| SourceRef::new(Kind::Secret, &secret.name, None))
        .collect()
}

/// As with a kubelet, a missing Secret holds nothing up, since the image may not need it.
pub fn resolve(
    context: &PodContext,
    known: &Known,
    findings: &mut Findings,
) -> Result<Vec<ImagePullSecret>, OverBudget> {
    let mut secrets = Vec::new();
    for source in sources(context) {
        match docker_config(known, source, &mut findings.budget) {
            Ok(docker_config_json) => secrets.push(ImagePullSecret {
                name: source.name.to_owned(),
                docker_config_json,
            }),
            Err(Gap::Loading) => findings.is_loading = true,
            // It is known to exist, so a pull without it would probably fail.
            Err(gap) if known.is_stale(source) => findings.note_gap(REASON, gap)?,
            Err(Gap::Missing(why)) => findings.warn(REASON, why),
            Err(Gap::OverBudget) => return Err(OverBudget),
        }
    }
    Ok(secrets)
}

/// The Secret's credentials in the format of `config.json`, whichever of the two it holds.
fn docker_config(
    known: &Known,
    source: SourceRef,
    budget: &mut InputBudget,
) -> Result<String, Gap> {
    let content = known.source(source)?;
    let entry = |key: &str| content?.data.get(key);
    if let Some(config) = entry(".dockerconfigjson") {
        return Ok(as_text(config, budget)?);
    }
    if let Some(auths) = entry(".dockercfg") {
        return Ok(format!("{{\"auths\":{}}}", as_text(auths, budget)?));
    }
    Err(Gap::Missing(format!(
        "secret {:?} holds no registry credentials",
        source.name
    )))
}

fn as_text(bytes: &[u8], budget: &mut InputBudget) -> Result<String, OverBudget> {
    budget.spend_on_entry(bytes.len())?;
    let text = String::from_utf8_lossy(bytes);
    // What replaces a byte that is not UTF-8 is longer than that byte.
    budget.spend(text.len().saturating_sub(bytes.len()))?;
    Ok(text.into_owned())
}
