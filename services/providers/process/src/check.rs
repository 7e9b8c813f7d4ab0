//! What the provider refuses, before anything of a pod touches the disk.

use std::path::{Component, Path};

use farnode_kube::names::is_label_value;
use farnode_proto::provider::{Container, Pod};
use farnode_server::text::one_line;

/// Whether a path names something below the directory that it is joined to.
fn stays_inside(path: &str) -> bool {
    !path.contains('\0')
        && Path::new(path)
            .components()
            .all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Whether something can be mounted there.
fn is_mount_point(path: &str) -> bool {
    let relative = path.trim_start_matches('/');
    let top = Path::new(relative)
        .components()
        .find(|part| *part != Component::CurDir);
    stays_inside(relative)
        && top.is_some_and(|top| {
            !["proc", ".farnode"]
                .iter()
                .any(|taken| top.as_os_str() == *taken)
        })
}

pub fn pod(pod: &Pod, node: &str) -> Result<(), String> {
    if pod.node_name != node {
        return Err(format!("this provider's only node is {node}"));
    }
    // These become file names.
    let names = pod
        .all_containers()
        .map(|container| &container.name)
        .chain(pod.volumes.iter().map(|volume| &volume.name));
    if let Some(bad) = names
        .chain([&pod.uid])
        .find(|name| name.is_empty() || !is_label_value(name))
    {
        return Err(format!(
            "{:?} is not a valid UID, container name or volume name",
            one_line(bad)
        ));
    }
    // Names that begin with ".." are for the versions of a volume.
    let mut paths = pod
        .volumes
        .iter()
        .flat_map(|volume| &volume.files)
        .map(|file| &file.path);
    if let Some(bad) = paths.find(|path| {
        !stays_inside(path)
            || ["..", "./"].iter().any(|start| path.starts_with(start))
            || path.is_empty()
            || *path == "."
    }) {
        return Err(format!(
            "the file {:?} is not inside its volume",
            one_line(bad)
        ));
    }
    pod.all_containers().try_for_each(|spec| {
        container(spec, pod).map_err(|problem| format!("container {} {problem}", spec.name))
    })
}

fn container(spec: &Container, pod: &Pod) -> Result<(), String> {
    // Arguments alone are run as they would be in an image with no entry point.
    if spec.command.is_empty() && spec.args.first().is_none_or(|first| first.starts_with('-')) {
        return Err(
            "has no command: the process provider ignores images, so set `command` to a program on its machine"
                .to_owned(),
        );
    }
    let message_path = Some(&spec.termination_message_path).filter(|path| !path.is_empty());
    if let Some(bad) = spec
        .mounts
        .iter()
        .map(|mount| &mount.path)
        .chain(message_path)
        .find(|path| !is_mount_point(path))
    {
        return Err(format!(
            "cannot have anything mounted at {:?}",
            one_line(bad)
        ));
    }
    if !stays_inside(spec.working_dir.trim_start_matches('/')) {
        return Err("has '..' in its workingDir".to_owned());
    }
    match spec.mounts.iter().find(|mount| {
        !stays_inside(&mount.sub_path)
            || pod.volumes.iter().all(|volume| volume.name != mount.volume)
    }) {
        Some(bad) => Err(format!(
            "mounts something at {:?} that is not inside one of the pod's volumes",
            one_line(&bad.path)
        )),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use farnode_proto::provider::{File, Mount, Volume};

    use super::*;

    fn check(file: &str, path: &str, sub_path: &str) -> Result<(), String> {
        let volumes = vec![Volume {
            name: "v".into(),
            files: vec![File {
                path: file.into(),
                ..Default::default()
            }],
            ..Default::default()
        }];
        let mounts = vec![Mount {
            volume: "v".into(),
            path: path.into(),
            sub_path: sub_path.into(),
            read_only: false,
        }];
        let containers = vec![Container {
            name: "c".into(),
            command: vec!["true".into()],
            mounts,
            ..Default::default()
        }];
        pod(
            &Pod {
                uid: "u".into(),
                node_name: "n".into(),
                volumes,
                containers,
                ..Default::default()
            },
            "n",
        )
    }

    #[test]
    fn no_path_can_leave_the_pods_directory() {
        assert_eq!(check("a/.b..c", "/etc/app/", "d/e"), Ok(()));
        for bad in [
            "../x",
            "a/../../x",
            "/etc/passwd",
            "..data",
            "./..data",
            "",
            "a\0",
        ] {
            assert!(check(bad, "/v", "").is_err(), "{bad}");
        }
        for bad in ["/", "/.", "/a/../../b", "/proc/self", "/./.farnode"] {
            assert!(check("a", bad, "").is_err(), "{bad}");
        }
        assert!(check("a", "/v", "..").is_err() && check("a", "/v", "/etc").is_err());
    }
}
