//! Gives each device to one pod at a time.
//!
//! Supervisors keep the record themselves, under a lock, so it holds while the provider is away. A
//! pod has its devices until it has stopped for good, also over a reboot.

use std::{
    collections::{BTreeMap, HashMap},
    fs::File,
    io,
};

use farnode_core::quantity::Amount;
use farnode_pod_runner::state::PodDir;
use farnode_proto::provider::{Container, Pod};

use super::{cdi::ContainerEdits, offer::OfferedDevices};
use crate::layout::{Layout, read_json, write_json};

/// The names of devices, by resource.
type DeviceNames = BTreeMap<String, Vec<String>>;

/// What each pod holds, by its UID. It is stored as it is.
type DeviceHolders = BTreeMap<String, DeviceNames>;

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
) -> Result<DeviceNames, String> {
    let mut chosen = DeviceNames::new();
    for (resource, devices) in offered {
        let needed = shares(pod, resource)
            .map(|share| share.end)
            .max()
            .unwrap_or(0);
        let holder = |name: &String| {
            let holds =
                |held: &DeviceNames| held.get(resource).is_some_and(|all| all.contains(name));
            holders
                .iter()
                .find(|(_, held)| holds(held))
                .map(|(uid, _)| uid)
        };
        let names = || devices.iter().map(|device| &device.name);
        let own = names().filter(|name| holder(name) == Some(&pod.uid));
        let free = names().filter(|name| holder(name).is_none());

        let available: Vec<_> = own.chain(free).take(needed).cloned().collect();
        if available.len() < needed {
            let free = available.len();
            return Err(format!(
                "the pod needs {needed} of {resource}, and {free} are free"
            ));
        }
        if needed > 0 {
            chosen.insert(resource.clone(), available);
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

fn edits(pod: &Pod, held: &DeviceNames, offered: &OfferedDevices) -> PodDevices {
    let mut all = PodDevices::new();
    for (resource, names) in held {
        for (spec, share) in pod.all_containers().zip(shares(pod, resource)) {
            let edits = all.entry(spec.name.clone()).or_default();
            let names = &names[share];
            for device in offered[resource]
                .iter()
                .filter(|device| names.contains(&device.name))
            {
                edits.merge(&device.shared);
                edits.merge(&device.own);
            }
        }
    }
    all
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::devices::cdi::CdiDevice;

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
            names.sort();
            assert!(names.windows(2).all(|pair| pair[0] != pair[1]));
        }
    }

    /// Every later release must open this.
    #[test]
    fn the_stored_form_of_version_1_opens() {
        let holders = serde_json::from_str(r#"{"other":{"vendor.test/gpu":["0"]}}"#).unwrap();
        let pod = Pod {
            containers: vec![container("main", 1)],
            ..Default::default()
        };
        assert_eq!(choose(&pod, &offered(2), &holders).unwrap()[GPU], ["1"]);
    }
}
