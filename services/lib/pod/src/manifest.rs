//! The parts of a pod's manifest that the provider contract has no typed field for.
//!
//! Names and meanings are those of Kubernetes' `PodSpec`.

use std::collections::BTreeMap;

use farnode_proto::provider::Pod;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::Value;

/// A pod's `spec`.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    /// The init containers, sidecars included.
    pub init_containers: Vec<ContainerSpec>,
    /// The app containers.
    pub containers: Vec<ContainerSpec>,
    /// The containers that were added to debug it.
    pub ephemeral_containers: Vec<ContainerSpec>,
    /// The volumes that its containers may mount.
    pub volumes: Vec<VolumeSpec>,
    /// The pod's own. [`PodSpec::security_of`] merges it with a container's.
    pub security_context: SecurityContext,
    /// If not empty, the pod's full name is `HOSTNAME.SUBDOMAIN.NAMESPACE.svc.DOMAIN`.
    pub subdomain: String,
    /// If not empty, the host name, whatever the other fields say.
    pub hostname_override: String,
    /// The host name is the pod's full name.
    #[serde(rename = "setHostnameAsFQDN")]
    pub set_hostname_as_fqdn: bool,
    /// The pod asks for the machine's network namespace.
    pub host_network: bool,
    /// The containers are to share one PID namespace.
    pub share_process_namespace: bool,
    /// What the pod as a whole may use.
    pub resources: PodResources,
}

/// The resources of a pod as a whole.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct PodResources {
    /// Quantities by resource name.
    pub limits: BTreeMap<String, String>,
}

/// A container of a [`PodSpec`].
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerSpec {
    /// Its name, unique in the pod.
    pub name: String,
    /// `None` if the manifest leaves it out.
    pub image_pull_policy: Option<PullPolicy>,
    /// The container's own, without the pod's.
    pub security_context: SecurityContext,
    /// The ports that it declares.
    pub ports: Vec<Port>,
    /// How it is stopped.
    pub lifecycle: ContainerLifecycle,
}

/// When a container's image is asked for at its registry.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
pub enum PullPolicy {
    /// At each start.
    Always,
    /// Only if the node lacks it.
    IfNotPresent,
    /// Never: the node must have it already.
    Never,
}

impl PullPolicy {
    /// The policy that the API server gives a container that states none, by its image's full name.
    pub fn default_for(image: &str) -> Self {
        if image.ends_with(":latest") {
            Self::Always
        } else {
            Self::IfNotPresent
        }
    }
}

/// A port of a container.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Port {
    /// The machine's port that is to lead to it, or 0.
    pub host_port: u16,
    /// The one address of the machine that has that port. Empty means all of them.
    #[serde(rename = "hostIP")]
    pub host_ip: String,
    /// Its number in the pod.
    pub container_port: u16,
    /// `TCP`, `UDP` or `SCTP`. Empty means TCP.
    pub protocol: String,
}

/// A container's `lifecycle`, less its hooks.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerLifecycle {
    /// The name of the signal that asks it to end. Empty leaves that to the image.
    pub stop_signal: String,
}

/// A volume of a pod.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct VolumeSpec {
    /// Its name, unique in the pod.
    pub name: String,
    /// Set if it is an emptyDir.
    pub empty_dir: Option<EmptyDir>,
    /// Without sources unless it is a projected volume.
    pub projected: Projected,
    /// Set if it is a path of the machine.
    pub host_path: Option<HostPath>,
    /// Set if it is a claim that the pod names.
    pub persistent_volume_claim: Option<ClaimSource>,
    /// Set if it is a claim that was made for the pod. Only its presence is read.
    pub ephemeral: Option<IgnoredAny>,
    /// Set if it is the files of an image.
    pub image: Option<ImageVolumeSource>,
}

/// A volume that is the files of an image.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ImageVolumeSource {
    /// The image's name.
    pub reference: String,
    /// `None` if the manifest leaves it out.
    pub pull_policy: Option<PullPolicy>,
}

/// A volume that is a file or directory of the machine.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct HostPath {
    /// Its path there.
    pub path: String,
    /// What must be at the path, such as `Directory` or `FileOrCreate`. Empty means anything.
    pub r#type: String,
}

/// A volume that is a PersistentVolumeClaim.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimSource {
    /// The claim, in the pod's namespace.
    pub claim_name: String,
    /// No container may write to it.
    pub read_only: bool,
}

/// A volume that starts out empty.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct EmptyDir {
    /// `Memory` for a tmpfs, or empty for the node's disk.
    pub medium: String,
    /// The most that it may hold, as a quantity.
    pub size_limit: Option<String>,
}

/// A volume of files from several sources.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Projected {
    /// `None` if the manifest has none, or `null`.
    pub sources: Option<Vec<Projection>>,
}

/// A source of a [`Projected`] volume.
#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Projection {
    /// Set if the source is a token.
    pub service_account_token: Option<TokenProjection>,
}

/// A service account's token in a [`Projected`] volume.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct TokenProjection {
    /// The token's file, relative to the volume.
    pub path: String,
}

/// The fields of a pod's `securityContext` and of a container's, together.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SecurityContext {
    /// The user, in place of the image's.
    pub run_as_user: Option<u32>,
    /// The primary group, in place of the image's.
    pub run_as_group: Option<u32>,
    /// `Some(true)` forbids starting as root.
    pub run_as_non_root: Option<bool>,
    /// The filter of system calls.
    pub seccomp_profile: Option<Profile>,

    // Only a pod has these.
    /// The group that owns the volumes, and that every container is in.
    pub fs_group: Option<u32>,
    /// `Always` or `OnRootMismatch`: when a claim's files are given to that group.
    pub fs_group_change_policy: String,
    /// Further groups of every container.
    pub supplemental_groups: Vec<u32>,
    /// `Strict` leaves out the groups that the image's /etc/group gives the user.
    pub supplemental_groups_policy: String,
    /// The kernel parameters to set.
    pub sysctls: Vec<Sysctl>,

    // Only a container has these.
    /// The Linux capabilities to add and to drop.
    pub capabilities: Capabilities,
    /// The container cannot write to its image's files.
    pub read_only_root_filesystem: bool,
    /// `Some(false)` keeps a process from gaining privileges, as through set-user-ID.
    pub allow_privilege_escalation: Option<bool>,
}

/// The choice of a seccomp profile.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Profile {
    /// `RuntimeDefault`, `Localhost` or `Unconfined`.
    pub r#type: String,
}

/// A kernel parameter for the pod's namespaces.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Sysctl {
    /// Its name, such as `net.core.somaxconn`.
    pub name: String,
    /// The text to write to it.
    pub value: String,
}

/// Changes to the runtime's default capabilities.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Capabilities {
    /// The names to add, such as `NET_ADMIN`.
    pub add: Vec<String>,
    /// The names to drop, or `ALL`.
    pub drop: Vec<String>,
}

/// A pod's `spec` as JSON, with every field. It is null if the pod has no valid manifest.
pub fn spec_json(pod: &Pod) -> Value {
    let manifest = serde_json::from_str::<Value>(&pod.manifest_json);
    let mut manifest = manifest.unwrap_or_default();
    manifest
        .get_mut("spec")
        .map(Value::take)
        .unwrap_or_default()
}

impl PodSpec {
    /// Reads a pod's manifest. A pod that has none gets the defaults. The error for an invalid one
    /// gives a column, and quotes nothing.
    pub fn of(pod: &Pod) -> Result<Self, String> {
        #[derive(Deserialize)]
        struct Manifest {
            #[serde(default)]
            spec: PodSpec,
        }
        if pod.manifest_json.is_empty() {
            return Ok(Self::default());
        }
        match serde_json::from_str::<Manifest>(&pod.manifest_json) {
            Ok(manifest) => Ok(manifest.spec),
            // serde's own message quotes the manifest, which is secret.
            Err(error) => Err(format!(
                "the pod's manifest is not valid at column {}",
                error.column()
            )),
        }
    }

    /// Init containers and then the others.
    pub fn all_containers(&self) -> impl Iterator<Item = &ContainerSpec> {
        self.init_containers.iter().chain(&self.containers)
    }

    /// The container of that name, of any kind.
    pub fn container(&self, name: &str) -> Option<&ContainerSpec> {
        self.all_containers()
            .chain(&self.ephemeral_containers)
            .find(|container| container.name == name)
    }

    /// The signal that the container names for its stop. Empty if it names none.
    pub fn stop_signal_of(&self, name: &str) -> &str {
        let container = self.container(name);
        container.map_or("", |container| &container.lifecycle.stop_signal)
    }

    /// The security context that holds for a container: its own, with the pod's values for the
    /// fields that it leaves unset.
    pub fn security_of(&self, name: &str) -> SecurityContext {
        let pod = self.security_context.clone();
        let Some(container) = self.container(name) else {
            return pod;
        };
        let own = container.security_context.clone();
        SecurityContext {
            run_as_user: own.run_as_user.or(pod.run_as_user),
            run_as_group: own.run_as_group.or(pod.run_as_group),
            run_as_non_root: own.run_as_non_root.or(pod.run_as_non_root),
            seccomp_profile: own.seccomp_profile.or(pod.seccomp_profile),
            fs_group: pod.fs_group,
            supplemental_groups: pod.supplemental_groups,
            supplemental_groups_policy: pod.supplemental_groups_policy,
            sysctls: pod.sysctls,
            ..own
        }
    }

    /// The user that every container is told to run as, if there is one.
    pub fn common_user(&self) -> Option<u32> {
        let mut users = self
            .all_containers()
            .map(|container| self.security_of(&container.name).run_as_user);
        let first = users.next()??;
        if users.all(|user| user == Some(first)) {
            Some(first)
        } else {
            None
        }
    }
}

impl VolumeSpec {
    /// Whether it is an emptyDir in memory.
    pub fn is_in_memory(&self) -> bool {
        self.empty_dir
            .as_ref()
            .is_some_and(|dir| dir.medium == "Memory")
    }

    /// The name of its claim, if it is one, in the pod of this name.
    pub fn claim_name(&self, pod: &str) -> Option<String> {
        if self.ephemeral.is_some() {
            return Some(format!("{pod}-{}", self.name));
        }
        Some(self.persistent_volume_claim.as_ref()?.claim_name.clone())
    }

    /// The paths of its service account tokens.
    pub fn token_paths(&self) -> impl Iterator<Item = &str> {
        let sources = self.projected.sources.iter().flatten();
        sources.filter_map(|source| Some(source.service_account_token.as_ref()?.path.as_str()))
    }
}

impl Profile {
    /// Whether it asks for no profile at all.
    pub fn is_unconfined(&self) -> bool {
        self.r#type == "Unconfined"
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_containers_security_context_overrides_its_pods() {
        let spec = json!({
            "securityContext": {
                "runAsUser": 1, "runAsGroup": 2, "fsGroup": 3, "runAsNonRoot": true,
            },
            "containers": [
                {"name": "a", "securityContext": {"runAsUser": 0, "runAsNonRoot": false}},
                {"name": "b"},
            ],
        });
        let spec: PodSpec = serde_json::from_value(spec).unwrap();
        let own = spec.security_of("a");
        assert_eq!(
            [own.run_as_user, own.run_as_group, own.fs_group],
            [Some(0), Some(2), Some(3)]
        );
        assert_eq!(own.run_as_non_root, Some(false));
        assert_eq!(spec.security_of("b").run_as_user, Some(1));
        assert_eq!(spec.common_user(), None);
    }

    #[test]
    fn an_invalid_manifest_is_not_quoted() {
        let pod = Pod {
            manifest_json: r#"{"spec": {"hostNetwork": "hunter2"}}"#.into(),
            ..Default::default()
        };
        assert!(!PodSpec::of(&pod).unwrap_err().contains("hunter2"));
    }
}
