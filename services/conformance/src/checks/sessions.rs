//! Exec, Attach and PortForward.

use farnode_proto::provider::{
    AttachRequest,
    Capability::{Attach, Exec, PortForward},
    ExecRequest, Pod, PortForwardRequest, ProcessStart,
    process_input::Kind as Input,
    process_output::Kind as Output,
};
use futures::{StreamExt, TryStreamExt, stream, stream::LocalBoxStream};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::{Code, Status};

use super::{Check, Need::*, stop::stopped_pod};
use crate::{
    probe::{Probe, Stop, Verdict, refused, require},
    sample::MAIN,
    target::persist,
    watcher::exit_code,
};

pub const ALL: &[Check] = &[
    check!(
        undeclared_exec,
        [Lacks(Exec)],
        "A call whose capability is not declared gets UNIMPLEMENTED."
    ),
    check!(
        exec_output,
        [Has(Exec), Shell],
        "Exec carries standard input, output and error, and ends with the exit code."
    ),
    check!(
        exec_terminal,
        [Has(Exec), Shell],
        "With `tty`, the command has a terminal, and all its output is stdout."
    ),
    check!(
        exec_refusals,
        [Has(Exec), Running],
        "No start first is INVALID_ARGUMENT; no such pod, NOT_FOUND; an ended one, FAILED_PRECONDITION."
    ),
    check!(
        exec_cancelled,
        [Has(Exec), Shell],
        "Cancelling Exec kills the command, and leaves the container running."
    ),
    check!(
        undeclared_attach,
        [Lacks(Attach)],
        "A call whose capability is not declared gets UNIMPLEMENTED."
    ),
    check!(
        attach_streams,
        [Has(Attach), Shell],
        "Attach joins the command's streams; cancelling leaves it running."
    ),
    check!(
        attach_not_found,
        [Has(Attach)],
        "Attach to an unknown pod gets NOT_FOUND."
    ),
    check!(
        undeclared_port_forward,
        [Lacks(PortForward)],
        "A call whose capability is not declared gets UNIMPLEMENTED."
    ),
    check!(
        port_forward_bytes,
        [Has(PortForward), Shell],
        "PortForward carries one TCP connection both ways."
    ),
    check!(
        port_forward_refusals,
        [Has(PortForward), Commands],
        "An unknown pod gets NOT_FOUND, and a closed port UNAVAILABLE."
    ),
];

struct Session {
    input: mpsc::UnboundedSender<Input>,
    output: LocalBoxStream<'static, Result<Option<Output>, Status>>,
    heard: Heard,
}

#[derive(Debug, Default, PartialEq)]
struct Heard {
    stdout: String,
    stderr: String,
    exit_code: Option<i32>,
}

fn start(pod: &Pod, command: Vec<String>) -> ProcessStart {
    ProcessStart {
        uid: pod.uid.clone(),
        container: MAIN.to_owned(),
        command,
        stdin: true,
        tty: false,
    }
}

impl Session {
    /// Exec, or else Attach.
    async fn open(probe: &Probe, exec: bool, first: Vec<Input>) -> Result<Self, Status> {
        let sent = match first.first() {
            Some(Input::Start(start)) => format!(
                "uid={:?} command={:?} tty={}",
                start.uid, start.command, start.tty
            ),
            _ => "with standard input in place of the start".to_owned(),
        };
        let (input, later) = mpsc::unbounded_channel();
        let (inputs, mut client) = (
            stream::iter(first).chain(UnboundedReceiverStream::new(later)),
            probe.streams(),
        );
        let output = if exec {
            let call = client.exec(inputs.map(|kind| ExecRequest { input: kind.into() }));
            probe
                .open(format!("Exec {sent}"), call)
                .await?
                .map_ok(|reply| reply.output?.kind)
                .boxed_local()
        } else {
            let call = client.attach(inputs.map(|kind| AttachRequest { input: kind.into() }));
            probe
                .open(format!("Attach {sent}"), call)
                .await?
                .map_ok(|reply| reply.output?.kind)
                .boxed_local()
        };
        Ok(Self {
            input,
            output,
            heard: Heard::default(),
        })
    }

    /// Reads until that holds or the stream ends.
    async fn read(&mut self, probe: &Probe, enough: impl Fn(&Heard) -> bool) -> Result<(), Status> {
        probe
            .in_time(async {
                while !enough(&self.heard)
                    && self.heard.stdout.len() + self.heard.stderr.len() < 1 << 20
                {
                    match self.output.try_next().await? {
                        Some(Some(Output::Stdout(bytes))) => {
                            self.heard.stdout += &String::from_utf8_lossy(&bytes)
                        }
                        Some(Some(Output::Stderr(bytes))) => {
                            self.heard.stderr += &String::from_utf8_lossy(&bytes)
                        }
                        Some(Some(Output::ExitCode(code))) => self.heard.exit_code = Some(code),
                        Some(None) => {}
                        None => break,
                    }
                }
                Ok(())
            })
            .await
    }
}

async fn run(probe: &Probe, exec: bool, inputs: Vec<Input>) -> Result<Heard, Status> {
    let mut session = Session::open(probe, exec, inputs).await?;
    session.read(probe, |_| false).await.map(|()| session.heard)
}

async fn refuses(probe: &Probe, exec: bool, pod: &Pod, code: Code) -> Verdict {
    let command = if exec {
        probe.target.args.pods.succeed_command.0.clone()
    } else {
        Vec::new()
    };
    refused(
        run(probe, exec, vec![Input::Start(start(pod, command))]).await,
        code,
    )
}

async fn undeclared_exec(probe: &Probe) -> Verdict {
    refuses(probe, true, &probe.pod(), Code::Unimplemented).await
}

async fn exec_output(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    probe.start(&pod).await?;
    let start = Input::Start(start(&pod, probe.shell("cat; echo err >&2; exit 5")));
    let heard = run(
        probe,
        true,
        vec![start, Input::Stdin("in\n".into()), Input::CloseStdin(true)],
    )
    .await?;
    let expected = Heard {
        stdout: "in\n".to_owned(),
        stderr: "err\n".to_owned(),
        exit_code: Some(5),
    };
    require(
        heard == expected,
        format_args!("{heard:?}, where {expected:?} is due"),
    )
}

async fn exec_terminal(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    probe.start(&pod).await?;
    let start = ProcessStart {
        tty: true,
        ..start(&pod, probe.shell("[ -t 0 ] && echo terminal >&2"))
    };
    let heard = run(probe, true, vec![Input::Start(start)]).await?;
    require(
        heard.stdout.contains("terminal") && heard.exit_code == Some(0),
        format_args!("{heard:?}"),
    )
}

async fn exec_refusals(probe: &Probe) -> Verdict {
    refused(
        run(probe, true, vec![Input::Stdin("in".into())]).await,
        Code::InvalidArgument,
    )?;
    refuses(probe, true, &probe.pod(), Code::NotFound).await?;
    refuses(
        probe,
        true,
        &stopped_pod(probe).await?.0,
        Code::FailedPrecondition,
    )
    .await
}

async fn exec_cancelled(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    let (mut watch, status) = probe.start(&pod).await?;
    let first = Input::Start(start(&pod, probe.shell("echo $$; exec sleep 60")));
    let mut session = Session::open(probe, true, vec![first]).await?;
    session
        .read(probe, |heard| heard.stdout.contains('\n'))
        .await?;
    let pid: u32 = session
        .heard
        .stdout
        .trim()
        .parse()
        .map_err(|_| Stop::Got(format!("{:?}", session.heard)))?;
    drop(session);
    probe.note("the cancellation of that call");
    let wait = probe.shell(&format!(
        "for i in $(seq 600); do kill -0 {pid} || exit 0; sleep 0.1; done; exit 1"
    ));
    let heard = run(probe, true, vec![Input::Start(start(&pod, wait))]).await?;
    require(heard.exit_code == Some(0), "the command still runs")?;
    watch.keeps_running(&status).await
}

async fn undeclared_attach(probe: &Probe) -> Verdict {
    refuses(probe, false, &probe.pod(), Code::Unimplemented).await
}

async fn attach_streams(probe: &Probe) -> Verdict {
    let mut pod = probe.script("while read -r line; do echo \"heard $line\"; done");
    pod.containers[0].stdin = true;
    let (mut watch, status) = probe.start(&pod).await?;
    let first = vec![
        Input::Start(start(&pod, Vec::new())),
        Input::Stdin("one\n".into()),
    ];
    let mut session = Session::open(probe, false, first).await?;
    let _ = session.input.send(Input::Stdin("two\n".into()));
    session
        .read(probe, |heard| heard.stdout.contains("heard two"))
        .await?;
    require(
        session.heard.stdout.contains("heard two"),
        format_args!("{:?}", session.heard),
    )?;
    drop(session);
    probe.note("the cancellation of that call");
    watch.keeps_running(&status).await
}

async fn attach_not_found(probe: &Probe) -> Verdict {
    refuses(probe, false, &probe.pod(), Code::NotFound).await
}

/// Sends a line to the port, and gives what comes back, up to the end of a line.
async fn forward(probe: &Probe, pod: &Pod, port: u32) -> Result<Vec<u8>, Status> {
    let first = PortForwardRequest {
        uid: pod.uid.clone(),
        port,
        data: Vec::new(),
    };
    let requests = stream::iter([
        first,
        PortForwardRequest {
            data: "ping\n".into(),
            ..Default::default()
        },
    ]);
    let (sent, mut client) = (
        format!(
            "PortForward uid={:?} port={port}, then \"ping\\n\"",
            pod.uid
        ),
        probe.streams(),
    );
    let (mut replies, mut bytes) = (
        probe
            .open(sent, client.port_forward(requests.chain(stream::pending())))
            .await?,
        Vec::new(),
    );
    probe
        .in_time(async {
            while bytes.len() < 5
                && let Some(reply) = replies.message().await?
            {
                bytes.extend(reply.data);
            }
            Ok(bytes)
        })
        .await
}

/// Below the range that kernels hand out by themselves, since pods may share their machine's ports.
fn unlikely_port() -> u32 {
    fastrand::u32(20_000..30_000)
}

async fn undeclared_port_forward(probe: &Probe) -> Verdict {
    refused(
        forward(probe, &probe.pod(), unlikely_port()).await,
        Code::Unimplemented,
    )
}

async fn port_forward_bytes(probe: &Probe) -> Verdict {
    let port = unlikely_port();
    // Small images have BusyBox's nc, and nearly all others have Perl.
    let perl = format!(
        "alarm 600; $s = IO::Socket::INET->new(LocalAddr => q(127.0.0.1:{port}), Listen => 5) or die; \
         while ($c = $s->accept) {{ print $c scalar <$c>; close $c }}"
    );
    let pod = probe.script(&format!(
        "command -v perl && exec perl -MIO::Socket::INET -e '{perl}'; exec nc -lk -s 127.0.0.1 -p {port} -e cat"
    ));
    let mut watch = probe.submit(&pod).await?;
    let started = watch.running(&pod).await;
    let echo = async || forward(probe, &pod, port).await;
    let answer = persist(probe.patience(), &[Code::Unavailable], echo).await;
    if probe.watch().await?.items.get(&pod.uid).and_then(exit_code) == Some(127) {
        return Err(Stop::Skip("the image has neither perl nor nc".to_owned()));
    }
    let bytes = started.and(answer.map_err(Stop::from))?;
    require(
        bytes == b"ping\n",
        format_args!(
            "{:?}, from a server that echoes",
            String::from_utf8_lossy(&bytes)
        ),
    )
}

async fn port_forward_refusals(probe: &Probe) -> Verdict {
    let pod = probe.pod();
    refused(forward(probe, &pod, unlikely_port()).await, Code::NotFound)?;
    probe.start(&pod).await?;
    refused(
        forward(probe, &pod, unlikely_port()).await,
        Code::Unavailable,
    )
}
