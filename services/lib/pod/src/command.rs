//! A container's command line and environment, from its spec and its image's defaults.

use std::collections::BTreeMap;

use farnode_proto::provider::{Container, Pod};

/// The `PATH` of a container whose image and spec set none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// The program and its arguments. The spec's `command` replaces both the image's `entrypoint` and
/// its `cmd`, and the spec's `args` replace only `cmd`. Empty if neither names a program.
pub fn command_line(
    pod: &Pod,
    spec: &Container,
    ips: &[String],
    entrypoint: &[String],
    cmd: &[String],
) -> Vec<String> {
    let mut words = Vec::new();
    // Image builders write an entry point that was cleared as one empty word.
    if spec.command.is_empty() && entrypoint != [""] {
        words.extend_from_slice(entrypoint);
    }
    if spec.command.is_empty() && spec.args.is_empty() {
        words.extend_from_slice(cmd);
    }
    let own = spec.command.iter().chain(&spec.args);
    words.extend(own.map(|word| pod.complete(word, ips)));
    words
}

/// Fails unless the container names a program, for a `provider` that ignores images. Arguments
/// alone are run as they would be in an image with no entry point.
pub fn require_program(spec: &Container, provider: &str) -> Result<(), String> {
    let starts_with_program = spec
        .args
        .first()
        .is_some_and(|first| !first.starts_with('-'));
    if !spec.command.is_empty() || starts_with_program {
        return Ok(());
    }
    Err(format!(
        "container {} has no command: {provider} ignores images, so set `command` to a program on \
         its machine",
        spec.name
    ))
}

/// The container's environment: `PATH`, then `defaults` in their order, then the spec's variables.
/// A later value replaces an earlier one.
pub fn environment<'a>(
    pod: &Pod,
    spec: &Container,
    ips: &[String],
    defaults: impl IntoIterator<Item = (&'a str, &'a str)>,
) -> BTreeMap<String, String> {
    let mut variables = BTreeMap::from([("PATH".to_owned(), DEFAULT_PATH.to_owned())]);
    for (name, value) in defaults {
        variables.insert(name.to_owned(), value.to_owned());
    }
    for variable in &spec.env {
        variables.insert(variable.name.clone(), pod.complete(&variable.value, ips));
    }
    variables
}

#[cfg(test)]
mod tests {
    use farnode_proto::provider::EnvVar;

    use super::*;

    fn words(text: &str) -> Vec<String> {
        text.split_whitespace().map(str::to_owned).collect()
    }

    #[test]
    fn command_and_args_replace_the_images_as_kubernetes_says() {
        for (command, args, expected) in [
            ("", "", "ep cmd"),
            ("c", "", "c"),
            ("", "a", "ep a"),
            ("c", "a", "c a"),
        ] {
            let spec = Container {
                command: words(command),
                args: words(args),
                ..Default::default()
            };
            let line = command_line(&Pod::default(), &spec, &[], &words("ep"), &words("cmd"));
            assert_eq!(line, words(expected));
        }
        let cleared = command_line(
            &Pod::default(),
            &Container::default(),
            &[],
            &[String::new()],
            &words("cmd"),
        );
        assert_eq!(cleared, ["cmd"]);
    }

    #[test]
    fn the_specs_variables_win_and_get_the_pods_address() {
        let pod = Pod {
            pod_ip_placeholder: "{ip}".into(),
            ..Default::default()
        };
        let spec = Container {
            env: vec![EnvVar {
                name: "A".into(),
                value: "{ip}".into(),
            }],
            ..Default::default()
        };
        let variables = environment(
            &pod,
            &spec,
            &words("10.0.0.2"),
            [("A", "image"), ("PATH", "/app")],
        );
        assert_eq!([&variables["A"], &variables["PATH"]], ["10.0.0.2", "/app"]);
    }
}
