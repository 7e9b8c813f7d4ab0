//! Decides which devices stand behind each `--resource`.

use std::{collections::BTreeMap, fs, path::PathBuf, str::FromStr};

use farnode_core::names::{is_label_key, is_under};

use super::cdi::{CdiDevice, CdiRegistry};

const USUAL_DIRS: [&str; 2] = ["/etc/cdi", "/var/run/cdi"];

/// Each resource that is made of devices, with those devices.
pub type OfferedDevices = BTreeMap<String, Vec<CdiDevice>>;

/// A value of `--resource`.
#[derive(Clone, Debug)]
pub struct ExtendedResource {
    pub name: String,
    pub count: u64,
}

impl FromStr for ExtendedResource {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const SYNTAX: &str = "expected NAME=N with a whole number, as in nvidia.com/gpu=2";
        let (name, count) = text.split_once('=').ok_or(SYNTAX)?;
        let name = name.trim();
        if !name.contains('/') || !is_label_key(name) || is_under(name, "kubernetes.io") {
            return Err(
                "the name must be DOMAIN/NAME, outside kubernetes.io, as in nvidia.com/gpu",
            );
        }
        Ok(Self {
            name: name.to_owned(),
            count: count.trim().parse().map_err(|_| SYNTAX)?,
        })
    }
}

/// Fails if a resource promises more devices than the machine's files have, or ones that cannot be
/// given to a container. With no `dirs` it reads the usual ones, which need not exist.
pub fn offer(resources: &[ExtendedResource], dirs: &[PathBuf]) -> Result<OfferedDevices, String> {
    let mut offered = OfferedDevices::new();
    if resources.is_empty() {
        return Ok(offered);
    }
    for dir in dirs {
        fs::read_dir(dir).map_err(|error| format!("--cdi-dir {}: {error}", dir.display()))?;
    }
    let usual = USUAL_DIRS.map(PathBuf::from);
    let registry = CdiRegistry::read(if dirs.is_empty() { &usual } else { dirs });
    for (index, ExtendedResource { name, count }) in resources.iter().enumerate() {
        if resources[..index]
            .iter()
            .any(|earlier| earlier.name == *name)
        {
            return Err(format!("--resource names {name} twice"));
        }
        match (registry.by_kind.get(name), registry.errors.first()) {
            (Some(devices), _) => {
                let chosen = choose(devices, *count);
                let chosen = chosen.map_err(|why| format!("--resource {name}={count}: {why}"))?;
                offered.insert(name.clone(), chosen);
            }
            // Pods would otherwise run without the devices that they were promised.
            (None, Some(error)) => {
                return Err(format!(
                    "cannot read a CDI file, which may be that of {name}: {error}"
                ));
            }
            (None, None) => {
                tracing::warn!("no CDI file has the kind {name}, so that resource is only a count");
            }
        }
    }
    for error in &registry.errors {
        tracing::warn!("cannot read a CDI file: {error}");
    }
    Ok(offered)
}

/// The first `count` devices. Drivers list each under several names, and all of them as `all`, and
/// two pods must not get one device that way.
fn choose(listed: &[CdiDevice], count: u64) -> Result<Vec<CdiDevice>, String> {
    let mut distinct: Vec<CdiDevice> = Vec::new();
    for device in listed {
        let is_group = device.name == "all" && listed.len() > 1;
        if !is_group && !distinct.iter().any(|earlier| earlier.own == device.own) {
            distinct.push(device.clone());
        }
    }
    if count > distinct.len() as u64 {
        let names = Vec::from_iter(distinct.iter().map(|device| device.name.as_str())).join(", ");
        return Err(format!(
            "the CDI files have only {} distinct: {names}",
            distinct.len()
        ));
    }
    distinct.truncate(count as usize);

    for CdiDevice { name, shared, own } in &distinct {
        if let Some(what) = shared.first_unsupported().or(own.first_unsupported()) {
            return Err(format!(
                "the device {name} needs {what}, which is not supported"
            ));
        }
    }
    Ok(distinct)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Laid out as a GPU's driver does it: each by number and by ID, and then all together.
    const GPUS: &str = "\u{feff}---
cdiVersion: 0.5.0
kind: vendor.test/gpu
devices:
- name: 0
  containerEdits: {deviceNodes: [{path: /dev/gpu0, major: 195}]}
- name: '1'
  containerEdits: {deviceNodes: [{path: /dev/gpu1}]}
- name: GPU-a
  containerEdits: {deviceNodes: [{path: /dev/gpu0, major: 195}]}
- name: all
  containerEdits: {deviceNodes: [{path: /dev/gpu0}, {path: /dev/gpu1}]}
containerEdits:
  hooks: [{hookName: createContainer, path: /bin/hook, args: [hook, --link, 1]}]
";

    fn offered(resources: &str, files: &[(&str, &str)]) -> Result<String, String> {
        let root = tempfile::tempdir().unwrap();
        let dirs = ["etc", "run"].map(|name| root.path().join(name));
        dirs.iter().for_each(|dir| fs::create_dir(dir).unwrap());
        for (path, text) in files {
            fs::write(root.path().join(path), text).unwrap();
        }
        let resources: Result<Vec<_>, _> = resources.split(',').map(str::parse).collect();
        let offered = offer(&resources?, &dirs)?;
        let nodes = offered
            .values()
            .flatten()
            .flat_map(|device| &device.own.device_nodes);
        Ok(Vec::from_iter(nodes.map(|node| node.source().to_str().unwrap())).join(" "))
    }

    #[test]
    fn each_device_is_offered_once_whatever_names_it_has() {
        let gpus = ("etc/gpu.yaml", GPUS);
        let both = offered(
            " vendor.test/gpu = 2,other.test/seats=50",
            &[gpus, ("etc/notes", "?")],
        );
        assert_eq!(both.unwrap(), "/dev/gpu0 /dev/gpu1");
        let windows = GPUS.replace('\n', "\r\n");
        assert_eq!(
            offered("vendor.test/gpu=1", &[("etc/a.yaml", &windows)]).unwrap(),
            "/dev/gpu0"
        );

        let later = "{\n\t\"kind\": \"vendor.test\\/gpu\", \"devices\": [{\"name\": \"1\",
            \"containerEdits\": {\"deviceNodes\": [{\"path\": \"/a\", \"hostPath\": \"/dev/new\"}]}}]\n}";
        let replaced = offered("vendor.test/gpu=2", &[gpus, ("run/gpu.json", later)]);
        assert_eq!(replaced.unwrap(), "/dev/gpu0 /dev/new");
    }

    #[test]
    fn a_resource_that_cannot_be_offered_says_why() {
        let with_network = format!("{GPUS}  netDevices: [{{name: eth1}}]\n");
        for (resources, file, expected) in [
            ("vendor.test/gpu=3", GPUS, "only 2 distinct: 0, 1"),
            ("vendor.test/gpu=1", &with_network, "needs netDevices"),
            ("vendor.test/gpu=1", "devices: 5", "gpu.yaml"),
            ("a.test/b=1,a.test/b=2", GPUS, "twice"),
            ("gpu=1", GPUS, "DOMAIN/NAME"),
            ("node.kubernetes.io/gpu=1", GPUS, "DOMAIN/NAME"),
            ("a.test/b=0.5", GPUS, "whole number"),
            ("a.test/b", GPUS, "NAME=N"),
        ] {
            let error = offered(resources, &[("etc/gpu.yaml", file)]).unwrap_err();
            assert!(error.contains(expected), "{resources}: {error}");
        }
    }
}
