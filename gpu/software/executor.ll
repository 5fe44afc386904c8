; The native half of executor.py: runs command buffers, and never needs the GIL.

; An op of a command buffer, as command_buffer.py packs it: kind, length in bytes, and five operands.
%Op = type { i32, i32, i64, i64, i64, i64, i64 }
; The scratch of the first thread that faulted, and the grid that helpers may join.
%Device = type { ptr, ptr }
; The next job of its runner, a command buffer, a job to wait for, and whether it is done.
%Job = type { ptr, ptr, ptr, i64 }
; A kernel's op, its next unclaimed block, and how many helpers are at work on it.
%Grid = type { ptr, i64, i64 }

; A pthread mutex and two condition variables, whose initial values are all zeros.
@lock = internal global [8 x i64] zeroinitializer
@progress = internal global [8 x i64] zeroinitializer
@offer = internal global [8 x i64] zeroinitializer

declare ptr @memmove(ptr, ptr, i64)
declare ptr @memset(ptr, i32, i64)
declare ptr @wmemset(ptr, i32, i64)
declare i32 @clock_gettime(i32, ptr)
declare i32 @sem_wait(ptr)
declare i32 @pthread_mutex_lock(ptr)
declare i32 @pthread_mutex_unlock(ptr)
declare i32 @pthread_cond_wait(ptr, ptr)
declare i32 @pthread_cond_broadcast(ptr)

; Runs a command buffer to its end, or until any kernel of the device has faulted.
define void @run(ptr %device, ptr %commands, ptr %scratch) {
start:
  br label %fetch
fetch:
  %op = phi ptr [ %commands, %start ], [ %following, %next ], [ %target, %jump ]
  %faulted = call i1 @faulted(ptr %device)
  br i1 %faulted, label %end, label %decode
decode:
  %kind = load i32, ptr %op
  %a = call i64 @operand(ptr %op, i64 0)
  %b = call i64 @operand(ptr %op, i64 1)
  %c = call i64 @operand(ptr %op, i64 2)
  %at = inttoptr i64 %a to ptr
  %value = trunc i64 %b to i32
  switch i32 %kind, label %end [
    i32 1, label %copy
    i32 2, label %fill8
    i32 3, label %fill16
    i32 4, label %fill32
    i32 5, label %kernel
    i32 6, label %test
    i32 7, label %jump
  ]
copy:
  ; 256 KiB at a time: out of cache, a fifth quicker than all at once (glibc 2.36 on AMD).
  %copied = phi i64 [ 0, %decode ], [ %total, %copy ]
  %left = sub i64 %c, %copied
  %piece = call i64 @llvm.umin.i64(i64 %left, i64 262144)
  %source = inttoptr i64 %b to ptr
  %from = getelementptr i8, ptr %source, i64 %copied
  %to = getelementptr i8, ptr %at, i64 %copied
  call ptr @memmove(ptr %to, ptr %from, i64 %piece)
  %total = add i64 %copied, %piece
  %unfinished = icmp ult i64 %total, %c
  br i1 %unfinished, label %copy, label %next
fill8:
  call ptr @memset(ptr %at, i32 %value, i64 %c)
  br label %next
fill16:
  %index = phi i64 [ 0, %decode ], [ %filled, %fill16 ]
  %half = trunc i32 %value to i16
  %element = getelementptr i16, ptr %at, i64 %index
  store i16 %half, ptr %element
  %filled = add i64 %index, 1
  %more = icmp ult i64 %filled, %c
  br i1 %more, label %fill16, label %next
fill32:
  call ptr @wmemset(ptr %at, i32 %value, i64 %c)
  br label %next
kernel:
  call void @launch(ptr %device, ptr %op, ptr %scratch)
  br label %next
test:
  %condition = load volatile i32, ptr %at
  %holds = icmp ne i32 %condition, 0
  br i1 %holds, label %next, label %jump
jump:
  %target = getelementptr i8, ptr %op, i64 %b
  br label %fetch
next:
  %length.at = getelementptr %Op, ptr %op, i64 0, i32 1
  %length = load i32, ptr %length.at
  %following = getelementptr i8, ptr %op, i32 %length
  br label %fetch
end:
  ret void
}

; A runner's thread: one job for each post of `posted`, from the one after `first`.
define void @serve(ptr %device, ptr %first, ptr %scratch, ptr %posted) {
start:
  br label %sleep
sleep:
  %last = phi ptr [ %first, %start ], [ %last, %sleep ], [ %job, %work ]
  %error = call i32 @sem_wait(ptr %posted)
  %interrupted = icmp ne i32 %error, 0
  br i1 %interrupted, label %sleep, label %take
take:
  %job = load ptr, ptr %last
  %after.at = getelementptr %Job, ptr %job, i64 0, i32 2
  %after = load ptr, ptr %after.at
  %free = icmp eq ptr %after, null
  br i1 %free, label %work, label %wait
wait:
  call void @await(ptr %device, ptr %after)
  br label %work
work:
  %commands.at = getelementptr %Job, ptr %job, i64 0, i32 1
  %commands = load ptr, ptr %commands.at
  call void @run(ptr %device, ptr %commands, ptr %scratch)
  %done.at = getelementptr %Job, ptr %job, i64 0, i32 3
  store atomic i64 1, ptr %done.at release, align 8
  call void @announce()
  br label %sleep
}

; Sleeps until the job is done or the device has faulted.
define void @await(ptr %device, ptr %job) {
start:
  %done.at = getelementptr %Job, ptr %job, i64 0, i32 3
  call i32 @pthread_mutex_lock(ptr @lock)
  br label %look
look:
  %flag = load atomic i64, ptr %done.at acquire, align 8
  %done = icmp ne i64 %flag, 0
  %faulted = call i1 @faulted(ptr %device)
  %over = or i1 %done, %faulted
  br i1 %over, label %end, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr @progress, ptr @lock)
  br label %look
end:
  call i32 @pthread_mutex_unlock(ptr @lock)
  ret void
}

; Whether the job is done. If so, all that it wrote is visible to the caller.
define i64 @is_done(ptr %job) {
  %done.at = getelementptr %Job, ptr %job, i64 0, i32 3
  %flag = load atomic i64, ptr %done.at acquire, align 8
  ret i64 %flag
}

; A helper's thread: joins whichever grid is on offer.
define void @help(ptr %device, ptr %scratch) {
start:
  %offered.at = getelementptr %Device, ptr %device, i64 0, i32 1
  call i32 @pthread_mutex_lock(ptr @lock)
  br label %look
look:
  %grid = load ptr, ptr %offered.at
  %none = icmp eq ptr %grid, null
  br i1 %none, label %sleep, label %join
sleep:
  call i32 @pthread_cond_wait(ptr @offer, ptr @lock)
  br label %look
join:
  %helpers.at = getelementptr %Grid, ptr %grid, i64 0, i32 2
  atomicrmw add ptr %helpers.at, i64 1 monotonic
  call i32 @pthread_mutex_unlock(ptr @lock)
  call i64 @claim_blocks(ptr %device, ptr %grid, ptr %scratch)
  call i32 @pthread_mutex_lock(ptr @lock)
  cmpxchg ptr %offered.at, ptr %grid, ptr null monotonic monotonic
  atomicrmw sub ptr %helpers.at, i64 1 monotonic
  call i32 @pthread_cond_broadcast(ptr @progress)
  br label %look
}

; A kernel's operands: entry, blocks, blocks a claim (0: never shared), and the nanoseconds that
; one thread would have needed last time. That decides whether waking the helpers will pay.
define internal void @launch(ptr %device, ptr %op, ptr %scratch) {
start:
  %grid = alloca %Grid
  %blocks = call i64 @operand(ptr %op, i64 1)
  %claim = call i64 @operand(ptr %op, i64 2)
  %small = icmp eq i64 %claim, 0
  br i1 %small, label %alone, label %weigh
alone:
  call void @run_blocks(ptr %device, ptr %op, ptr %scratch, i64 0, i64 %blocks)
  ret void
weigh:
  store %Grid zeroinitializer, ptr %grid
  store ptr %op, ptr %grid
  %offered.at = getelementptr %Device, ptr %device, i64 0, i32 1
  %helpers.at = getelementptr %Grid, ptr %grid, i64 0, i32 2
  %time.at = getelementptr %Op, ptr %op, i64 0, i32 5
  %last.time = load double, ptr %time.at
  %long = fcmp ogt double %last.time, 2.0e5
  br i1 %long, label %offer, label %work
offer:
  call i32 @pthread_mutex_lock(ptr @lock)
  cmpxchg ptr %offered.at, ptr null, ptr %grid monotonic monotonic
  call i32 @pthread_mutex_unlock(ptr @lock)
  call i32 @pthread_cond_broadcast(ptr @offer)
  br label %work
work:
  %began = call i64 @now()
  %mine = call i64 @claim_blocks(ptr %device, ptr %grid, ptr %scratch)
  %ended = call i64 @now()
  %elapsed = sub i64 %ended, %began
  %elapsed.real = uitofp i64 %elapsed to double
  %blocks.real = uitofp i64 %blocks to double
  %mine.real = uitofp i64 %mine to double
  %share = fdiv double %mine.real, %blocks.real
  %time = fdiv double %elapsed.real, %share
  store double %time, ptr %time.at
  br i1 %long, label %withdraw, label %end
withdraw:
  call i32 @pthread_mutex_lock(ptr @lock)
  cmpxchg ptr %offered.at, ptr %grid, ptr null monotonic monotonic
  br label %look
look:
  %helpers = load atomic i64, ptr %helpers.at monotonic, align 8
  %joined = icmp eq i64 %helpers, 0
  br i1 %joined, label %unlock, label %sleep
sleep:
  call i32 @pthread_cond_wait(ptr @progress, ptr @lock)
  br label %look
unlock:
  call i32 @pthread_mutex_unlock(ptr @lock)
  br label %end
end:
  ret void
}

; Runs the grid's blocks, in increasing order, until none is left. Returns how many it ran.
define internal i64 @claim_blocks(ptr %device, ptr %grid, ptr %scratch) noinline {
start:
  %op = load ptr, ptr %grid
  %blocks = call i64 @operand(ptr %op, i64 1)
  %claim = call i64 @operand(ptr %op, i64 2)
  %unclaimed.at = getelementptr %Grid, ptr %grid, i64 0, i32 1
  br label %take
take:
  %ran = phi i64 [ 0, %start ], [ %total, %work ]
  %first = atomicrmw add ptr %unclaimed.at, i64 %claim monotonic
  %exhausted = icmp uge i64 %first, %blocks
  %faulted = call i1 @faulted(ptr %device)
  %over = or i1 %exhausted, %faulted
  br i1 %over, label %end, label %work
work:
  %left = sub i64 %blocks, %first
  %count = call i64 @llvm.umin.i64(i64 %left, i64 %claim)
  %stop = add i64 %first, %count
  call void @run_blocks(ptr %device, ptr %op, ptr %scratch, i64 %first, i64 %stop)
  %total = add i64 %ran, %count
  br label %take
end:
  ret i64 %ran
}

define internal void @run_blocks(ptr %device, ptr %op, ptr %scratch, i64 %first, i64 %stop) {
start:
  %address = call i64 @operand(ptr %op, i64 0)
  %entry = inttoptr i64 %address to ptr
  %record = getelementptr %Op, ptr %op, i64 1
  %status = call i32 %entry(ptr %record, ptr %scratch, i64 %first, i64 %stop)
  %fine = icmp eq i32 %status, 0
  br i1 %fine, label %end, label %fault
fault:
  cmpxchg ptr %device, ptr null, ptr %scratch release monotonic
  call void @announce()
  br label %end
end:
  ret void
}

define internal void @announce() noinline {
  call i32 @pthread_mutex_lock(ptr @lock)
  call i32 @pthread_mutex_unlock(ptr @lock)
  call i32 @pthread_cond_broadcast(ptr @progress)
  ret void
}

define internal i1 @faulted(ptr %device) alwaysinline {
  %scratch = load atomic ptr, ptr %device monotonic, align 8
  %faulted = icmp ne ptr %scratch, null
  ret i1 %faulted
}

define internal i64 @operand(ptr %op, i64 %index) alwaysinline {
  %operands = getelementptr %Op, ptr %op, i64 0, i32 2
  %at = getelementptr i64, ptr %operands, i64 %index
  %operand = load i64, ptr %at
  ret i64 %operand
}

; CLOCK_MONOTONIC, in nanoseconds.
define internal i64 @now() noinline {
  %time = alloca [2 x i64]
  call i32 @clock_gettime(i32 1, ptr %time)
  %seconds = load i64, ptr %time
  %nanoseconds.at = getelementptr i64, ptr %time, i64 1
  %nanoseconds = load i64, ptr %nanoseconds.at
  %whole = mul i64 %seconds, 1000000000
  %now = add i64 %whole, %nanoseconds
  ret i64 %now
}

declare i64 @llvm.umin.i64(i64, i64)
