//! Sends the reads of backends to worker threads, and those of files to the stream's own method.

use std::collections::VecDeque;
use std::io;
use std::task::Waker;
use std::time::Duration;

use super::worker::WorkerMethod;
use super::{Completion, Method, Request, Ticket};
use crate::{Fallback, IoMethod, StreamOptions, Workers};

pub(super) struct WithBackends {
    files: Box<dyn Method>,
    workers: Option<Workers>,
    overlaps: bool,
    threads: Option<WorkerMethod>,
    on_threads: Vec<Ticket>,
    done: VecDeque<Completion>,
}

impl WithBackends {
    pub fn new(files: Box<dyn Method>, options: &StreamOptions) -> Self {
        Self {
            files,
            workers: options.workers.clone(),
            overlaps: options.io_method != IoMethod::Sync,
            threads: None,
            on_threads: Vec::new(),
            done: VecDeque::new(),
        }
    }

    fn forget(&mut self, completion: &Completion) {
        self.on_threads.retain(|&ticket| ticket != completion.request.ticket);
    }
}

impl Method for WithBackends {
    fn submit(&mut self, mut request: Request) {
        let Some((_, depth)) = request.descriptor.preference() else {
            return self.files.submit(request);
        };
        if depth == 1 || !self.overlaps {
            let result = request.read_now();
            return self.done.push_back(Completion { request, result });
        }
        self.on_threads.push(request.ticket);
        let start = || WorkerMethod::for_backends(self.workers.as_ref());
        self.threads.get_or_insert_with(start).submit(request);
    }

    fn flush(&mut self) -> io::Result<()> {
        self.files.flush()
    }

    fn reap(&mut self, waker: Option<&Waker>) -> Option<Completion> {
        self.done.pop_front().or_else(|| self.files.reap(waker)).or_else(|| {
            self.threads.as_mut()?.reap(waker).inspect(|completion| self.forget(completion))
        })
    }

    fn wait(&mut self, wanted: Ticket) -> io::Result<(Completion, bool)> {
        match &mut self.threads {
            Some(threads) if self.on_threads.contains(&wanted) => {
                self.files.flush()?;
                threads.wait(wanted).inspect(|(completion, _)| self.forget(completion))
            }
            _ => self.files.wait(wanted),
        }
    }

    fn withdraw(&mut self) -> Option<Request> {
        self.files.withdraw()
    }

    fn system_calls(&self) -> u64 {
        self.files.system_calls()
    }

    fn choice(&self) -> Option<(IoMethod, &[Fallback])> {
        self.files.choice()
    }

    fn virtual_time(&self) -> Option<Duration> {
        self.files.virtual_time()
    }
}
