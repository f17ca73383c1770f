//! Choosing and starting an I/O method.

use std::str::FromStr;
use std::{fmt, io};

use super::backends::WithBackends;
use super::on_demand::OnDemand;
use super::sync::SyncMethod;
use super::worker::WorkerMethod;
use super::{Domain, Method};
use crate::{Caching, Error, Fallback, StreamOptions};

/// How reads are carried out. Parses from and displays as `auto`, `sync`, `worker` and `io_uring`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum IoMethod {
    /// `io_uring` where it works. Otherwise `sync`, or `worker` for direct reads, which advice
    /// cannot help; the stream then has a [`Fallback`] that says why.
    ///
    /// Unless it is a [full scan](StreamOptions::full_scan), a stream is `sync` until it has enough
    /// reads from the disk to overlap, so one that is short or finds all cached never pays for a ring.
    #[default]
    Auto,
    /// `preadv` on the consumer's thread, with `POSIX_FADV_WILLNEED` ahead of scattered reads.
    Sync,
    /// `preadv` on [`Workers`](crate::Workers), for what is not in the kernel's cache.
    Worker,
    /// A ring of the stream's own, with batched submission. Needs Linux 5.6.
    IoUring,
}

impl IoMethod {
    fn name(self) -> &'static str {
        match self {
            Self::Auto => "auto",
            Self::Sync => "sync",
            Self::Worker => "worker",
            Self::IoUring => "io_uring",
        }
    }
}

impl fmt::Display for IoMethod {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The text names no [`IoMethod`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the I/O methods are auto, sync, worker and io_uring")]
#[non_exhaustive]
pub struct ParseIoMethodError;

impl FromStr for IoMethod {
    type Err = ParseIoMethodError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        [Self::Auto, Self::Sync, Self::Worker, Self::IoUring]
            .into_iter()
            .find(|method| method.name() == text)
            .ok_or(ParseIoMethodError)
    }
}

/// A method that has started.
pub(crate) struct Selected {
    pub method: Box<dyn Method>,
    pub name: IoMethod,
    pub domain: Domain,
    pub fallbacks: Vec<Fallback>,
}

impl Selected {
    pub fn new(method: impl Method + 'static, name: IoMethod, domain: Domain) -> Self {
        Self { method: Box::new(method), name, domain, fallbacks: Vec::new() }
    }

    pub fn with_backends(self, options: &StreamOptions) -> Self {
        if options.simulated_disk.is_some() {
            return self;
        }
        Self { method: Box::new(WithBackends::new(self.method, options)), ..self }
    }

    pub fn for_thread(options: &StreamOptions) -> Result<Self, Error> {
        if let Some(disk) = &options.simulated_disk {
            return Ok(Self::new(disk.attach(), options.io_method, Domain::Threads));
        }
        match options.io_method {
            IoMethod::Auto if options.full_scan => Ok(Self::first_that_starts(options)),
            IoMethod::Auto => {
                Ok(Self::new(OnDemand::new(options), IoMethod::Sync, Domain::Threads))
            }
            method => Self::start(method, options).map_err(|cause| Error::Method { method, cause }),
        }
    }

    pub fn first_that_starts(options: &StreamOptions) -> Self {
        let choices: &[IoMethod] = match options.caching {
            Caching::Buffered => &[IoMethod::IoUring, IoMethod::Sync],
            Caching::Direct => &[IoMethod::IoUring, IoMethod::Worker, IoMethod::Sync],
        };
        let mut refusals: Vec<(IoMethod, io::Error)> = Vec::new();
        // A method that was never built in has not been fallen back from.
        for &used in choices.iter().filter(|&&it| it != IoMethod::IoUring || cfg!(with_io_uring)) {
            match Self::start(used, options) {
                Ok(mut selected) => {
                    selected.fallbacks.extend(refusals.into_iter().map(|(refused, cause)| {
                        Fallback::Method { refused, used, reason: cause.to_string() }
                    }));
                    return selected;
                }
                Err(cause) => refusals.push((used, cause)),
            }
        }
        unreachable!("the last choice is sync, which always starts")
    }

    pub fn for_task(options: &StreamOptions) -> Result<Self, Error> {
        let name = Self::only_for_tasks(IoMethod::Worker, options)?;
        let method = WorkerMethod::start(options.workers.as_ref())
            .map_err(|cause| Error::Method { method: name, cause })?;
        Ok(Self::new(method, name, Domain::Tasks))
    }

    #[cfg(with_tokio_uring)]
    pub fn for_tokio_uring(options: &StreamOptions) -> Result<Self, Error> {
        let name = Self::only_for_tasks(IoMethod::IoUring, options)?;
        let domain = Domain::TokioUring(std::thread::current().id());
        Ok(Self::new(super::tokio_uring::TokioUringMethod::start(), name, domain))
    }

    fn only_for_tasks(only: IoMethod, options: &StreamOptions) -> Result<IoMethod, Error> {
        let method = options.io_method;
        if options.simulated_disk.is_none() && (method == IoMethod::Auto || method == only) {
            return Ok(only);
        }
        let reason = format!("this kind of async stream reads only by {only}, on a real disk");
        Err(Error::Method { method, cause: io::Error::new(io::ErrorKind::Unsupported, reason) })
    }

    fn start(name: IoMethod, options: &StreamOptions) -> io::Result<Self> {
        let domain = Domain::Threads;
        Ok(match name {
            IoMethod::Auto | IoMethod::Sync => {
                Self::new(SyncMethod::new(!options.sequential), name, domain)
            }
            IoMethod::Worker => {
                Self::new(WorkerMethod::start(options.workers.as_ref())?, name, domain)
            }
            #[cfg(with_io_uring)]
            IoMethod::IoUring => {
                let expects_cached = options.io_method == IoMethod::Auto && options.full_scan;
                let ring = super::uring::UringMethod::start(options.concurrency(), expects_cached)?;
                Self::new(ring, name, domain)
            }
            #[cfg(not(with_io_uring))]
            IoMethod::IoUring => {
                return Err(io::Error::new(io::ErrorKind::Unsupported, "it is not in this build"));
            }
        })
    }
}
