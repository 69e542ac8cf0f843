use crate::{Run, file, memshard, run};

#[test]
fn fingerprints_agree_when_clients_do() {
    let fingerprint = |options| run(&format!("fingerprint {options}")).success();
    assert_eq!(fingerprint("-s a,b"), fingerprint("-s b:11211 -s a"));
    assert_ne!(fingerprint("-s a,b"), fingerprint("-s a,b --scheme ketama"));
    assert_ne!(fingerprint("-s a,b"), fingerprint("-s a,b --hash-tag {}"));
}

#[test]
fn every_command_has_examples_and_completions() {
    let help = run("--help").success();
    let script = run("completions bash").success();
    let rows = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let commands: Vec<_> = rows
        .map_while(|row| row.split_whitespace().next())
        .collect();
    assert!(commands.contains(&"locate"));
    for command in commands.into_iter().filter(|&command| command != "help") {
        assert!(
            run(&format!("{command} --help"))
                .success()
                .contains("Examples:"),
            "{command}"
        );
        assert!(script.contains(command));
    }
}

#[test]
fn wrong_usage_exits_with_2() {
    run("locate key").assert_fails(2, "--servers");
    run("locate -s a --scheme katana key").assert_fails(2, "choose from ring, ketama");
    run("locate -s @no-such-file key").assert_fails(2, "no-such-file");
}

#[test]
fn a_closed_pipe_is_quiet_and_does_not_hide_a_failed_check() {
    let into_closed_pipe = |arguments| {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let mut command = memshard(arguments);
        command.stdin(file("key\n").into_file()).stdout(writer);
        Run::from(command.output().unwrap())
    };
    for arguments in [
        "locate -s a",
        "plan --from a --keys -",
        "plan --from a --keys - --json",
        "fingerprint -s a",
        "completions zsh",
    ] {
        into_closed_pipe(arguments).success();
    }
    into_closed_pipe("plan --from a,b --keys - --tolerance 1%").assert_fails(1, "tolerance");
}

#[test]
fn errors_show_neither_control_bytes_nor_passwords() {
    for arguments in [
        "locate -s a\x07 k",
        "locate -s @\x07 k",
        "locate -s a --scheme \x07 k",
        "locate -s a --\x07 k",
        "locate -s a k\x07",
        "locate -s bob:sesame@a k",
        "fingerprint -s a bob:sesame@b",
    ] {
        // Without forced colour, control bytes are stripped on the way into a pipe.
        let output = memshard(arguments).env("CLICOLOR_FORCE", "1").output();
        let run = Run::from(output.unwrap());
        run.assert_fails(2, "error");
        assert!(
            !run.stderr.contains('\x07') && !run.stderr.contains("sesame"),
            "{}",
            run.stderr
        );
    }
}
