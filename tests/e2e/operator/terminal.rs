//! What reaches a terminal or a pipe.

use std::{fs, io, iter, process::Command};

use shunt_lab::*;

use super::{ask, assert_line};

pub fn scenarios() -> Vec<Scenario> {
    vec![
        scenario!(names_never_arrive_as_control_characters).once().bare(),
        scenario!(colour_is_for_terminals_and_a_closed_pipe_is_no_error).once(),
    ]
}

/// Nothing checks the name in an endpoint's `targetRef`.
const ODD: &str = "x\u{1b}[2J\u{7}\r\u{9b}\u{202e}\"";

fn names_never_arrive_as_control_characters(lab: &Lab) {
    let folder = lab.n1.dir().join("odd");
    let draft = lab.service(&[]).endpoints([Endpoint::new(ODD, lab.a2.addresses, Some(ODD))]);
    let to = (draft.cluster_ips().v4, SERVICE_PORT).into();
    fs::create_dir(&folder).unwrap();
    for (index, object) in draft.objects().iter().chain([&lab.n1.object()]).enumerate() {
        fs::write(folder.join(format!("{index}.json")), object.to_string()).unwrap();
    }
    let agent = lab.start(&lab.n1, &ProxySpec::shunt().flags(&format!("--manifests {}", folder.display())));
    let _stream = lab.vm.dial(to).tcp();

    let mut outputs = Vec::new();
    for format in ["table", "json"] {
        for command in ["services", "flows", &format!("explain {to}")] {
            outputs.push(agent.cli(&format!("{command} -o {format}")).success());
        }
        let monitor = Daemon::start("monitor", &mut agent.command(&format!("monitor --count 1 -o {format}")));
        wait_until("an event", || lab.client.dial(to).outcome().is_answered() && monitor.exit_status().is_some());
        outputs.push(monitor.log());
    }
    for output in outputs {
        assert!(!output.contains(|c: char| c != '\n' && c.is_control() || c == '\u{202e}'), "{output:?}");
        assert_line(&output, &["x\\", "[2J"]);
    }
    assert_eq!(ask(&agent, "services").1["frontends"][0]["backends"][0]["pod"], ODD, "JSON keeps the value");
}

fn colour_is_for_terminals_and_a_closed_pipe_is_no_error(lab: &Lab) {
    let (agent, web) = (lab.proxy(&lab.n1), lab.service(&[&lab.a2]).create());
    for words in
        ["status", "services", "flows", "doctor", "monitor --duration 1ms", &format!("explain {}", web.cluster_ip(V4))]
    {
        let command = agent.command(words);
        let line: Vec<_> =
            iter::once(command.get_program()).chain(command.get_args()).map(|word| word.to_string_lossy()).collect();
        let on_a_terminal = |no_colour: &str| {
            let mut script = Command::new("script");
            script.args(["-qec", &line.join(" "), "/dev/null"]).env("TERM", "xterm").env("NO_COLOR", no_colour);
            Ran::of(&mut script).success()
        };
        assert!(on_a_terminal("").contains('\u{1b}'), "{words} has no colour");
        assert!(!on_a_terminal("1").contains('\u{1b}'), "{words} ignores NO_COLOR");
        assert!(!agent.cli(words).success().contains('\u{1b}'), "{words} colours a pipe");

        let (_, unread) = io::pipe().unwrap();
        let ran = Ran::of(agent.command(words).stdout(unread));
        assert!(ran.code == Some(0) && !ran.stderr.contains("error"), "{ran:?}");
        assert_line(&agent.cli(&format!("{words} --help")).success(), &["Examples:"]);
    }
}
