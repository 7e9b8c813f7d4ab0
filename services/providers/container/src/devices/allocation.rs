//! Gives each device to one pod at a time.
//!
//! Supervisors keep the record themselves, under a lock, so it holds while the provider is away. A
//! pod has its devices until it has stopped for good, also over a reboot.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    fs::File,
    io,
    path::PathBuf,
};

use farnode_core::quantity::Amount;
use farnode_pod_runner::state::PodDir;
use farnode_proto::provider::{Container, Pod};
use serde::{Deserialize, Serialize};

use super::{
    cdi::{CdiDevice, ContainerEdits},
    offer::OfferedDevices,
};
use crate::layout::{Layout, read_json, write_json};

/// One pod's devices, by resource.
type HeldDevices = BTreeMap<String, Vec<HeldDevice>>;

/// What each pod holds, by its UID. It is stored as it is.
type DeviceHolders = BTreeMap<String, HeldDevices>;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct HeldDevice {
    name: String,
    /// By these it is recognised if its driver has written its file again, with other names.
    nodes: Vec<PathBuf>,
}

impl HeldDevice {
    fn of(device: &CdiDevice) -> Self {
        let nodes = device.own.device_nodes.iter();
        Self {
            name: device.name.clone(),
            nodes: nodes.map(|node| node.source().to_owned()).collect(),
        }
    }

    /// Its place among the devices on offer, if it is still one of them.
    fn position(&self, offered: &[CdiDevice]) -> Option<usize> {
        let by_name = offered.iter().position(|device| device.name == self.name);
        by_name.or_else(|| {
            offered
                .iter()
                .position(|device| Self::of(device).nodes == self.nodes)
        })
    }
}

/// What is added to each container, by its name.
pub type PodDevices = HashMap<String, ContainerEdits>;

/// The pod's devices, which it is given now unless it has them. The inner error says what it has to
/// wait for. It blocks while another supervisor allocates.
pub fn allocate(layout: &Layout, pod: &Pod) -> io::Result<Result<PodDevices, String>> {
    let offered: OfferedDevices = read_json(&layout.offered_devices())?.unwrap_or_default();
    let lock = File::create(layout.devices_lock())?;
    lock.lock()?;

    let mut holders: DeviceHolders = read_json(&layout.device_holders())?.unwrap_or_default();
    holders.retain(|uid, _| PodDir(layout.0.join("pods").join(uid)).may_run());
    let held = match choose(pod, &offered, &holders) {
        Ok(held) => held,
        Err(shortage) => return Ok(Err(shortage)),
    };
    let edits = edits(pod, &held, &offered);
    if !held.is_empty() {
        holders.insert(pod.uid.clone(), held);
        write_json(&layout.device_holders(), &holders)?;
    }
    Ok(Ok(edits))
}

fn choose(
    pod: &Pod,
    offered: &OfferedDevices,
    holders: &DeviceHolders,
) -> Result<HeldDevices, String> {
    // After a reboot, the provider can start before a driver has written its file.
    let mut held_before = holders
        .get(&pod.uid)
        .into_iter()
        .flat_map(HeldDevices::keys);
    if let Some(resource) = held_before.find(|resource| !offered.contains_key(*resource)) {
        return Err(format!(
            "the provider had no devices of {resource} when it started; check its --resource and \
             the CDI files, and restart it"
        ));
    }

    let mut chosen = HeldDevices::new();
    for (resource, devices) in offered {
        let mut own = Vec::new();
        let mut free = BTreeSet::from_iter(0..devices.len());
        for (uid, held) in holders {
            let held = held.get(resource).into_iter().flatten();
            for position in held.filter_map(|device| device.position(devices)) {
                if free.remove(&position) && *uid == pod.uid {
                    own.push(position);
                }
            }
        }

        let needed = shares(pod, resource)
            .map(|share| share.end)
            .max()
            .unwrap_or(0);
        let available = own.len() + free.len();
        if available < needed {
            return Err(format!(
                "the pod needs {needed} of {resource}, and {available} are free"
            ));
        }
        for position in own.into_iter().chain(free).take(needed) {
            let device = HeldDevice::of(&devices[position]);
            chosen.entry(resource.clone()).or_default().push(device);
        }
    }
    Ok(chosen)
}

/// Which of the pod's devices each container gets, in the order of [`Pod::all_containers`]. An init
/// container that ends leaves its own to the containers after it.
fn shares<'a>(
    pod: &'a Pod,
    resource: &'a str,
) -> impl Iterator<Item = std::ops::Range<usize>> + 'a {
    let mut first_free: usize = 0;
    pod.all_containers().enumerate().map(move |(index, spec)| {
        let share = first_free..first_free.saturating_add(count(spec, resource));
        if spec.sidecar || index >= pod.init_containers.len() {
            first_free = share.end;
        }
        share
    })
}

fn count(spec: &Container, resource: &str) -> usize {
    let limit = spec
        .limits
        .get(resource)
        .and_then(|text| text.parse::<Amount>().ok());
    limit.map_or(0, |limit| limit.whole().try_into().unwrap_or(usize::MAX))
}

fn edits(pod: &Pod, held: &HeldDevices, offered: &OfferedDevices) -> PodDevices {
    let mut all = PodDevices::new();
    for (resource, held) in held {
        let devices = &offered[resource];
        for (spec, share) in pod.all_containers().zip(shares(pod, resource)) {
            let edits = all.entry(spec.name.clone()).or_default();
            for position in held[share].iter().filter_map(|own| own.position(devices)) {
                edits.merge(&devices[position].shared);
                edits.merge(&devices[position].own);
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: &str = "vendor.test/gpu";

    fn offered(count: usize) -> OfferedDevices {
        let device = |number: usize| CdiDevice {
            name: number.to_string(),
            shared: ContainerEdits {
                env: vec!["driver".into()],
                ..Default::default()
            },
            own: ContainerEdits {
                env: vec![number.to_string()],
                ..Default::default()
            },
        };
        [(GPU.to_owned(), (0..count).map(device).collect())].into()
    }

    fn container(name: &str, count: usize) -> Container {
        Container {
            name: name.into(),
            sidecar: name == "sidecar",
            limits: [(GPU.to_owned(), count.to_string())].into(),
            ..Default::default()
        }
    }

    #[test]
    fn containers_that_run_together_share_no_device() {
        let pod = Pod {
            init_containers: vec![container("sidecar", 1), container("init", 3)],
            containers: vec![container("a", 1), container("none", 0), container("b", 1)],
            ..Default::default()
        };
        let held = choose(&pod, &offered(5), &DeviceHolders::new()).unwrap();
        assert_eq!(held[GPU].len(), 4);
        let edits = edits(&pod, &held, &offered(5));
        assert_eq!(
            ["sidecar", "init", "a", "none", "b"].map(|name| edits[name].env.join(" ")),
            ["driver 0", "driver 1 2 3", "driver 1", "", "driver 2"]
        );
    }

    #[test]
    fn no_device_ever_has_two_pods_and_a_pod_keeps_its_own() {
        let mut random = fastrand::Rng::with_seed(17);
        let mut holders = DeviceHolders::new();
        for _ in 0..5000 {
            let number = random.usize(..6);
            let pod = Pod {
                uid: number.to_string(),
                containers: vec![container("main", number % 3 + 1)],
                ..Default::default()
            };
            if random.u8(..3) == 0 {
                holders.remove(&pod.uid);
                continue;
            }
            let in_use = holders.values().flat_map(|held| &held[GPU]).count();
            match choose(&pod, &offered(5), &holders) {
                Ok(held) => {
                    let before = holders.insert(pod.uid, held.clone());
                    assert!(before.is_none_or(|before| before == held));
                }
                Err(_) => assert!(!holders.contains_key(&pod.uid) && in_use + number % 3 + 1 > 5),
            }
            let mut names = Vec::from_iter(holders.values().flat_map(|held| &held[GPU]));
            names.sort_by_key(|held| &held.name);
            assert!(names.windows(2).all(|pair| pair[0] != pair[1]));
        }
    }

    /// Every later release must open this.
    #[test]
    fn a_stored_device_of_version_1_stays_taken_when_its_file_renames_it_or_goes() {
        let stored = r#"{"other":{"vendor.test/gpu":[{"name":"old","nodes":["/dev/gpu0"]}]}}"#;
        let holders = serde_json::from_str(stored).unwrap();
        let mut offered = offered(2);
        let nodes = serde_json::from_str(r#"[{"path": "/dev/gpu0"}]"#).unwrap();
        offered.get_mut(GPU).unwrap()[0].own.device_nodes = nodes;
        let pod = |uid: &str| Pod {
            uid: uid.into(),
            containers: vec![container("main", 1)],
            ..Default::default()
        };
        let name_for = |uid| {
            choose(&pod(uid), &offered, &holders).unwrap()[GPU][0]
                .name
                .clone()
        };
        assert_eq!([name_for("new"), name_for("other")], ["1", "0"]);

        let shortage = choose(&pod("other"), &OfferedDevices::new(), &holders).unwrap_err();
        assert!(shortage.contains("no devices of vendor.test/gpu"));
    }
}
