//! A client under test, which takes a scenario's steps as JSON.

use std::{
    fs,
    io::{BufRead, BufReader, Write},
    process::{Child, Command, Stdio},
    sync::mpsc::{Receiver, channel},
    thread,
};

use serde_json::{Value as Json, json};
use tempfile::NamedTempFile;

use crate::support::process::PATIENCE;

pub trait Driver {
    fn ask(&mut self, step: &str, arguments: Json) -> Json;

    fn log(&self) -> String;
}

/// A driver in another language. It answers on standard output, and logs to standard error.
pub struct Program {
    child: Child,
    answers: Receiver<String>,
    log: NamedTempFile,
}

impl Program {
    pub fn start(command: &mut Command) -> Box<dyn Driver> {
        let log = NamedTempFile::new().unwrap();
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(log.reopen().unwrap());
        let (mut child, (sender, answers)) = (command.spawn().unwrap(), channel());
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Box::new(Self { child, answers, log })
    }
}

impl Driver for Program {
    fn ask(&mut self, step: &str, mut arguments: Json) -> Json {
        arguments["step"] = step.into();
        writeln!(self.child.stdin.as_mut().unwrap(), "{arguments}").ok();
        match self.answers.recv_timeout(PATIENCE) {
            Ok(line) => serde_json::from_str(&line).unwrap(),
            Err(cause) => json!({ "error": cause.to_string() }),
        }
    }

    fn log(&self) -> String {
        fs::read_to_string(&self.log).unwrap()
    }
}

impl Drop for Program {
    fn drop(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }
}
