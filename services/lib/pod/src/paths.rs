//! The check of a pod's names and paths, which comes before anything of the pod touches the disk.

use std::{
    collections::HashSet,
    path::{Component, Path},
};

use farnode_core::{
    names::{is_dns_label, is_label_value},
    text::one_line,
};
use farnode_proto::provider::{Container, Pod};

/// Checks that no name or path of a pod can lead out of the directory that it is joined to. The
/// error is for the pod's owner.
///
/// Of an ephemeral container only the name is checked, since its faults must not count against the
/// pod. [`check_one`] is for the rest.
pub fn check(pod: &Pod) -> Result<(), String> {
    // These become file names.
    let containers = pod.containers_with_ephemeral();
    let containers = containers.map(|container| &container.name);
    let volumes = pod.volumes.iter().map(|volume| &volume.name);
    let mut names = containers.clone().chain(volumes).chain([&pod.uid]);
    if let Some(bad) = names.find(|name| name.is_empty() || !is_label_value(name)) {
        return Err(format!(
            "{:?} is not a valid UID, container name or volume name",
            one_line(bad)
        ));
    }

    if pod.service_links && !is_dns_label(&pod.namespace) {
        return Err(format!(
            "{:?} is not a valid namespace",
            one_line(&pod.namespace)
        ));
    }

    let mut seen = HashSet::new();
    for name in containers {
        if !seen.insert(name) {
            return Err(format!("two containers are named {name}"));
        }
    }

    let mut files = pod.volumes.iter().flat_map(|volume| &volume.files);
    if let Some(bad) = files.find(|file| !is_volume_file(&file.path)) {
        return Err(format!(
            "the file {:?} is not inside its volume",
            one_line(&bad.path)
        ));
    }

    let volumes = pod.volumes.iter().map(|volume| &volume.name).collect();
    for spec in pod.all_containers() {
        check_container(spec, &volumes).map_err(|problem| about(spec, &problem))?;
    }
    Ok(())
}

/// Checks the paths of one container of a pod that has passed [`check`].
pub fn check_one(pod: &Pod, spec: &Container) -> Result<(), String> {
    let volumes = pod.volumes.iter().map(|volume| &volume.name).collect();
    check_container(spec, &volumes).map_err(|problem| about(spec, &problem))
}

fn about(spec: &Container, problem: &str) -> String {
    format!("container {} {problem}", spec.name)
}

fn check_container(spec: &Container, volumes: &HashSet<&String>) -> Result<(), String> {
    for variable in &spec.file_variables {
        if !volumes.contains(&variable.volume) || !stays_inside(&variable.path) {
            return Err(format!(
                "reads the variable {:?} from outside the pod's volumes",
                one_line(&variable.name)
            ));
        }
    }
    for mount in &spec.mounts {
        check_mount_point(&mount.path)?;
    }
    if !spec.termination_message_path.is_empty() {
        check_mount_point(&spec.termination_message_path)?;
    }
    if !stays_inside(spec.working_dir.trim_start_matches('/')) {
        return Err("has '..' in its workingDir".to_owned());
    }
    for mount in &spec.mounts {
        if !volumes.contains(&mount.volume) || !stays_inside(&mount.sub_path) {
            return Err(format!(
                "mounts something at {:?} that is not inside one of the pod's volumes",
                one_line(&mount.path)
            ));
        }
    }
    Ok(())
}

fn check_mount_point(path: &str) -> Result<(), String> {
    if is_mount_point(path) {
        return Ok(());
    }
    Err(format!(
        "cannot have anything mounted at {:?}",
        one_line(path)
    ))
}

/// Whether a path names something below the directory that it is joined to.
fn stays_inside(path: &str) -> bool {
    let mut parts = Path::new(path).components();
    !path.contains('\0')
        && parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Whether a volume may have a file at this path. Names that begin with ".." are reserved for the
/// directories that hold the volume's versions.
fn is_volume_file(path: &str) -> bool {
    let is_reserved = path.starts_with("..") || path.starts_with("./");
    stays_inside(path) && !is_reserved && !matches!(path, "" | ".")
}

/// Whether something may be mounted at this path: not at the root, nor in /proc or /.farnode.
fn is_mount_point(path: &str) -> bool {
    let relative = path.trim_start_matches('/');
    let Some(top) = Path::new(relative).iter().find(|part| *part != ".") else {
        return false;
    };
    stays_inside(relative) && top != "proc" && top != ".farnode"
}

#[cfg(test)]
mod tests {
    use farnode_proto::provider::{File, Mount, Volume};

    use super::*;

    fn check_paths(file: &str, path: &str, sub_path: &str) -> Result<(), String> {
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
            mounts,
            ..Default::default()
        }];
        check(&Pod {
            uid: "u".into(),
            volumes,
            containers,
            ..Default::default()
        })
    }

    #[test]
    fn no_path_can_leave_the_pods_directory() {
        assert_eq!(check_paths("a/.b..c", "/etc/app/", "d/e"), Ok(()));
        for bad in [
            "../x",
            "a/../../x",
            "/etc/passwd",
            "..data",
            "./..data",
            "",
            "a\0",
        ] {
            assert!(check_paths(bad, "/v", "").is_err(), "{bad}");
        }
        for bad in ["/", "/.", "/a/../../b", "/proc/self", "/./.farnode"] {
            assert!(check_paths("a", bad, "").is_err(), "{bad}");
        }
        assert!(check_paths("a", "/v", "..").is_err());
        assert!(check_paths("a", "/v", "/etc").is_err());
    }
}
