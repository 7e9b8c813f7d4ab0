//! Reads the files of the Container Device Interface, in which a driver says what a container needs
//! in order to use each of its devices.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use farnode_core::{lists::append_new, text::one_line};
use serde::{Deserialize, Serialize};
use serde_json::Value;

/// A device, with all that its file says about it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct CdiDevice {
    pub name: String,
    /// What any of the file's devices needs.
    pub shared: ContainerEdits,
    pub own: ContainerEdits,
}

/// What is added to a container.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ContainerEdits {
    /// Each is `NAME=VALUE`.
    pub env: Vec<String>,
    pub device_nodes: Vec<DeviceNode>,
    pub mounts: Vec<CdiMount>,
    pub hooks: Vec<CdiHook>,
    pub additional_gids: Vec<u32>,
    /// The rest, such as `netDevices` and `intelRdt`, which take root.
    #[serde(flatten)]
    pub unsupported: BTreeMap<String, Value>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DeviceNode {
    pub path: PathBuf,
    host_path: Option<PathBuf>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CdiMount {
    pub host_path: PathBuf,
    pub container_path: PathBuf,
    #[serde(default)]
    r#type: String,
    #[serde(default)]
    pub options: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CdiHook {
    /// When it runs, as the OCI runtime specification names that.
    pub hook_name: String,
    pub path: PathBuf,
    #[serde(default)]
    pub args: Vec<String>,
    #[serde(default)]
    pub env: Vec<String>,
    pub timeout: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CdiFile {
    kind: String,
    devices: Vec<CdiFileDevice>,
    #[serde(default)]
    container_edits: ContainerEdits,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct CdiFileDevice {
    name: String,
    #[serde(default)]
    container_edits: ContainerEdits,
}

/// What the machine's files hold.
#[derive(Default)]
pub struct CdiRegistry {
    pub by_kind: BTreeMap<String, Vec<CdiDevice>>,
    /// Why each of the other files could not be read.
    pub errors: Vec<String>,
}

impl CdiRegistry {
    /// A directory may be absent. A device in a later one takes the place of one of the same name.
    pub fn read(dirs: &[PathBuf]) -> Self {
        let mut registry = Self::default();
        for dir in dirs {
            let entries = fs::read_dir(dir).into_iter().flatten().flatten();
            let mut paths: Vec<_> = entries.map(|entry| entry.path()).collect();
            paths.retain(|path| {
                path.extension()
                    .is_some_and(|end| end == "json" || end == "yaml")
            });
            paths.sort();
            for path in paths {
                match read_file(&path) {
                    Ok(file) => registry.add(file),
                    Err(error) => {
                        let error = one_line(&error.to_string());
                        registry.errors.push(format!("{}: {error}", path.display()));
                    }
                }
            }
        }
        registry
    }

    fn add(&mut self, file: CdiFile) {
        let devices = self.by_kind.entry(file.kind).or_default();
        for device in file.devices {
            let device = CdiDevice {
                name: device.name,
                shared: file.container_edits.clone(),
                own: device.container_edits,
            };
            match devices.iter_mut().find(|other| other.name == device.name) {
                Some(earlier) => *earlier = device,
                None => devices.push(device),
            }
        }
    }
}

/// JSON is YAML too.
fn read_file(path: &Path) -> Result<CdiFile, Box<dyn std::error::Error>> {
    Ok(serde_saphyr::from_str(&fs::read_to_string(path)?)?)
}

impl DeviceNode {
    /// Its path on the machine.
    pub fn source(&self) -> &Path {
        self.host_path.as_ref().unwrap_or(&self.path)
    }
}

impl ContainerEdits {
    /// Adds what it lacks of `other`.
    pub fn merge(&mut self, other: &Self) {
        append_new(&mut self.env, &other.env);
        append_new(&mut self.device_nodes, &other.device_nodes);
        append_new(&mut self.mounts, &other.mounts);
        append_new(&mut self.hooks, &other.hooks);
        append_new(&mut self.additional_gids, &other.additional_gids);
    }

    /// The first thing that it asks for and cannot have.
    pub fn first_unsupported(&self) -> Option<String> {
        let is_bind = |mount: &&CdiMount| matches!(&*mount.r#type, "" | "bind" | "none");
        if let Some(mount) = self.mounts.iter().find(|mount| !is_bind(mount)) {
            return Some(format!("a mount of the type {}", mount.r#type));
        }
        self.unsupported.keys().next().cloned()
    }

    /// The files of the machine that it names.
    pub fn host_paths(&self) -> impl Iterator<Item = &Path> {
        let nodes = self.device_nodes.iter().map(DeviceNode::source);
        let mounts = self.mounts.iter().map(|mount| &*mount.host_path);
        nodes
            .chain(mounts)
            .chain(self.hooks.iter().map(|hook| &*hook.path))
    }
}
