//! Reads through the ring of the tokio-uring runtime that polls the stream.
//!
//! tokio-uring's operations cannot leave their thread, but a stream can. So each batch is awaited by
//! a local task, which posts the completions to the stream's mailbox.
//!
//! The runtime submits its queue only when the queue is full, or when no task can run. One busy
//! task would therefore hold up every read forever, and a task that reads cached data would hold up
//! the sockets of all others. [`force_submission`] prevents both.

use std::cell::{Cell, RefCell};
use std::pin::pin;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;
use std::{io, mem, panic};

use bytes::BytesMut;
use io_uring_06::{cqueue, opcode, squeue, types};
use nix::errno::Errno;
use send_wrapper::SendWrapper;
use tokio::runtime::{self, Handle, RuntimeFlavor};
use tokio::time::{sleep, timeout};
use tokio_uring::{InFlightOneshot, OneshotOutputTransform, UnsubmittedOneshot};

use super::mailbox::Mailbox;
use super::request::{Completion, Device, Request};
use super::uring::{Iovecs, bytes_read, read_entry};
use crate::buffer::Buffer;

/// The default size of the runtime's submission queue. A larger one takes several attempts to fill.
const QUEUE_ENTRIES: usize = 256;
/// The runtime counts as busy if it has submitted nothing for this long.
const PATIENCE: Duration = Duration::from_millis(1);
/// A shorter timer makes the kernel reprogram its clock for each wait, which slowed reads by 8%.
const WATCH_INTERVAL: Duration = Duration::from_millis(20);
/// This many yields take about 2 ms, and forcing a submission takes about 1% of that.
const YIELDS_PER_SUBMISSION: u32 = 128;

thread_local! {
    /// The runtime that [`watch`] is running on. Each batch holds a reference, and so keeps it going.
    static WATCHED: RefCell<Weak<runtime::Id>> = const { RefCell::new(Weak::new()) };
    /// The runtime that was seen last, and whether it is one of tokio-uring.
    static TESTED: Cell<Option<(runtime::Id, bool)>> = const { Cell::new(None) };
    static IS_BUSY: Cell<bool> = const { Cell::new(false) };
    static YIELDS: Cell<u32> = const { Cell::new(0) };
    /// The memory of reads that were in flight when their runtime was dropped.
    static RETIRED: RefCell<Vec<(Buffer, Vec<BytesMut>, Iovecs)>> = const { RefCell::new(Vec::new()) };
}

pub(super) struct TokioRing {
    mailbox: Arc<Mailbox>,
    batch: Vec<Box<Request>>,
}

impl TokioRing {
    pub fn new(mailbox: &Arc<Mailbox>) -> Self {
        Self { mailbox: Arc::clone(mailbox), batch: Vec::new() }
    }
}

impl Device for TokioRing {
    fn submit(&mut self, request: Box<Request>) {
        self.batch.push(request);
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.batch.is_empty() {
            return Ok(());
        }
        let why = "the stream is not polled by a tokio-uring runtime";
        let watched = watched(current_runtime().ok_or_else(|| io::Error::other(why))?);
        let start_read = |mut request: Box<Request>| {
            let mut iovecs = Iovecs::default();
            let entry = read_entry!(&mut request, &mut iovecs);
            // The operation owns the descriptor, the buffers and the iovecs until it completes.
            let mailbox = Arc::clone(&self.mailbox);
            start(InFlight { request: Some(request), iovecs, mailbox }, entry)
        };
        let reads: Vec<_> = self.batch.drain(..).map(start_read).collect();
        // The stream needs the reads in this order anyway.
        spawn(async move {
            for read in reads {
                read.await;
            }
            drop(watched);
        });
        if IS_BUSY.get() {
            force_submission();
        }
        Ok(())
    }

    fn withdraw(&mut self) -> Option<Box<Request>> {
        self.batch.pop()
    }

    /// The runtime makes the system calls, for all its tasks together.
    fn system_calls(&self) -> u64 {
        0
    }
}

struct InFlight {
    request: Option<Box<Request>>,
    iovecs: Iovecs,
    mailbox: Arc<Mailbox>,
}

impl Drop for InFlight {
    fn drop(&mut self) {
        let Some(mut request) = self.request.take() else { return };
        // A runtime that is being dropped frees its operations first, and waits for the kernel only
        // afterwards. So the memory must live until this thread runs another runtime, or exits.
        let (buffer, frames) = request.replace_memory();
        let mut memory = Some((buffer, frames, mem::take(&mut self.iovecs)));
        let _ = RETIRED.try_with(|retired| retired.borrow_mut().extend(memory.take()));
        mem::forget(memory);
        self.mailbox.post(Completion { request, result: Err(Errno::ECANCELED.into()) });
    }
}

/// Posts the completion of a read. A no-op has none.
struct Post;

impl OneshotOutputTransform for Post {
    type Output = ();
    type StoredData = Option<InFlight>;

    fn transform_oneshot_output(self, read: Option<InFlight>, completion: cqueue::Entry) {
        if let Some(mut read) = read
            && let Some(request) = read.request.take()
        {
            read.mailbox.post(Completion { request, result: bytes_read(completion.result()) });
        }
    }
}

fn start(
    read: impl Into<Option<InFlight>>,
    entry: squeue::Entry,
) -> InFlightOneshot<Option<InFlight>, Post> {
    UnsubmittedOneshot::new(read.into(), Post, entry).submit()
}

/// Unlike `tokio_uring::spawn`, this also works from a task that `tokio::spawn` has started. The
/// runtime has one thread, so the wrapper never sees another.
fn spawn(task: impl Future<Output = ()> + 'static) {
    tokio::spawn(SendWrapper::new(task));
}

/// Returns the runtime that is polling the caller, if it is one of tokio-uring. That crate offers no
/// test for it, and panics in any other.
fn current_runtime() -> Option<runtime::Id> {
    let handle = Handle::try_current().ok()?;
    let id = (handle.runtime_flavor() == RuntimeFlavor::CurrentThread).then(|| handle.id())?;
    let known = TESTED.get().filter(|(tested, _)| *tested == id);
    let (_, has_ring) = known.unwrap_or_else(|| (id, panic::catch_unwind(start_no_op).is_ok()));
    TESTED.set(Some((id, has_ring)));
    has_ring.then_some(id)
}

fn start_no_op() {
    drop(start(None, opcode::Nop::new().build()));
}

/// Makes sure that [`watch`] runs for as long as the result exists.
fn watched(runtime: runtime::Id) -> Rc<runtime::Id> {
    WATCHED.with_borrow_mut(|known| {
        known.upgrade().filter(|it| **it == runtime).unwrap_or_else(|| {
            RETIRED.take();
            let reads = Rc::new(runtime);
            *known = Rc::downgrade(&reads);
            spawn(watch(Rc::clone(&reads)));
            reads
        })
    })
}

/// Tests from time to time whether the runtime still submits by itself.
async fn watch(reads: Rc<runtime::Id>) {
    while Rc::strong_count(&reads) > 1 {
        sleep(WATCH_INTERVAL).await;
        IS_BUSY.set(false);
        let mut probe = pin!(tokio_uring::no_op());
        while timeout(PATIENCE, &mut probe).await.is_err() {
            IS_BUSY.set(true);
            force_submission();
        }
    }
}

/// Fills the submission queue with no-ops, which is the only way to make a busy runtime submit it.
fn force_submission() {
    (0..QUEUE_ENTRIES).for_each(|_| start_no_op());
}

/// Called when a task yields although it could continue, which keeps the runtime busy.
pub(crate) fn after_yield() {
    YIELDS.set((YIELDS.get() + 1) % YIELDS_PER_SUBMISSION);
    if YIELDS.get() == 0 && current_runtime().is_some() {
        force_submission();
    }
}
