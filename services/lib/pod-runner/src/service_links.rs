//! Each namespace's service links: one file that the provider writes, and that the supervisors of
//! all its pods read when they start a container.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fs, io,
    os::unix::fs::chown,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use farnode_core::error::if_present;
use farnode_proto::provider::{Container, EnvVar, Pod, SetServiceLinksRequest};
use prost::Message;

use crate::{files, ownership::User, state::PodDir};

/// The directory's name in the state directory, which gives the files' format.
pub const DIRECTORY: &str = "service-links.v1";

/// The contract has links kept for this long in a namespace that has no pod.
const LIFETIME: Duration = Duration::from_secs(600);

/// The container, with its namespace's links as they are now.
pub(crate) fn add_to(spec: &Container, pod: &Pod, dir: &PodDir) -> io::Result<Container> {
    let mut spec = spec.clone();
    if !pod.service_links {
        return Ok(spec);
    }
    let path = dir.0.join("../..").join(DIRECTORY).join(&pod.namespace);
    let bytes = if_present(fs::read(path))?.unwrap_or_default();
    let mut variables = SetServiceLinksRequest::decode(&*bytes)?.variables;
    variables.extend(spec.env.into_iter().map(|own| (own.name, own.value)));
    let variables = variables.into_iter();
    spec.env = variables
        .map(|(name, value)| EnvVar { name, value })
        .collect();
    Ok(spec)
}

/// The provider's end.
pub(crate) struct ServiceLinkFiles {
    dir: PathBuf,
    /// Whom supervisors run as.
    owner: Option<User>,
    /// When each namespace's links were last set, if that was within the lifetime.
    set_at: HashMap<String, Instant>,
    swept_at: Option<Instant>,
}

impl ServiceLinkFiles {
    pub fn new(state_dir: &Path, owner: Option<User>) -> Self {
        Self {
            dir: state_dir.join(DIRECTORY),
            owner,
            set_at: HashMap::new(),
            swept_at: None,
        }
    }

    /// `namespace` must be a DNS label.
    pub fn set(
        &mut self,
        namespace: String,
        variables: BTreeMap<String, String>,
        now: Instant,
    ) -> io::Result<()> {
        let record = SetServiceLinksRequest {
            variables,
            ..Default::default()
        };
        let bytes = record.encode_to_vec();
        let path = self.dir.join(&namespace);
        self.set_at.insert(namespace, now);
        if if_present(fs::read(&path))?.as_ref() == Some(&bytes) {
            return Ok(());
        }

        files::private_dir(&self.dir)?;
        if let Some(owner) = self.owner {
            chown(&self.dir, Some(owner.uid), Some(owner.gid))?;
        }
        files::replace(&path, &bytes)
    }

    /// Once in a lifetime, deletes the links that are older than that and have no pod.
    pub fn sweep(
        &mut self,
        namespaces_with_pods: impl FnOnce() -> HashSet<String>,
        now: Instant,
    ) -> io::Result<()> {
        if self.swept_at.is_some_and(|at| now - at < LIFETIME) {
            return Ok(());
        }
        self.swept_at = Some(now);
        self.set_at.retain(|_, at| now - *at < LIFETIME);

        let in_use = namespaces_with_pods();
        for entry in fs::read_dir(&self.dir)? {
            let path = entry?.path();
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            if !in_use.contains(&*name) && !self.set_at.contains_key(&*name) {
                fs::remove_file(&path)?;
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn links(value: &str) -> BTreeMap<String, String> {
        [("DB_PORT", value), ("OWN", "link")]
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .into()
    }

    fn environment(root: &Path, namespace: &str, service_links: bool) -> Vec<String> {
        let dir = PodDir(root.join("pods/u"));
        fs::create_dir_all(&dir.0).unwrap();
        let pod = Pod {
            namespace: namespace.into(),
            service_links,
            ..Default::default()
        };
        let spec = Container {
            env: vec![EnvVar {
                name: "OWN".into(),
                value: "own".into(),
            }],
            ..Default::default()
        };
        let env = add_to(&spec, &pod, &dir).unwrap().env;
        Vec::from_iter(env.iter().map(|it| format!("{}={}", it.name, it.value)))
    }

    #[test]
    fn a_container_gets_the_newest_links_of_its_namespace_below_its_own_variables() {
        let root = tempfile::tempdir().unwrap();
        let root = root.path();
        let mut files = ServiceLinkFiles::new(root, None);
        for value in ["1", "2"] {
            files.set("a".into(), links(value), Instant::now()).unwrap();
        }
        assert_eq!(environment(root, "a", true), ["DB_PORT=2", "OWN=own"]);
        assert_eq!(environment(root, "a", false), ["OWN=own"]);
        assert_eq!(environment(root, "b", true), ["OWN=own"]);
    }

    /// These bytes are what version 1 writes. Every later release must open them.
    #[test]
    fn links_of_version_1_open() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("service-links.v1");
        fs::create_dir(&dir).unwrap();
        fs::write(dir.join("a"), b"\x12\x06\x0a\x01K\x12\x01v").unwrap();
        assert_eq!(environment(root.path(), "a", true), ["K=v", "OWN=own"]);
    }

    #[test]
    fn only_old_links_without_a_pod_are_swept() {
        let root = tempfile::tempdir().unwrap();
        let mut files = ServiceLinkFiles::new(root.path(), None);
        let began = Instant::now();
        let later = began + LIFETIME;
        for (namespace, at) in [("used", began), ("unused", began), ("new", later)] {
            files.set(namespace.into(), links("1"), at).unwrap();
        }
        files.sweep(|| ["used".to_owned()].into(), later).unwrap();
        let is_kept = |namespace| files.dir.join(namespace).exists();
        assert_eq!(["used", "unused", "new"].map(is_kept), [true, false, true]);
    }
}
