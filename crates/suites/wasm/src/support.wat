;; WASI for one case, and the memory operators that need loops. This code shares the program's
;; memory, and its accesses are checked like the program's. Only this code can reach the case's input
;; and output.
;;
;; A program can import the functions that are exported here. The numbers given to $stop are those
;; of `abi::Stop`.
(module
  (import "kernel" "peek8" (func $peek8 (param i64) (result i32)))
  (import "kernel" "peek64" (func $peek64 (param i64) (result i64)))
  (import "kernel" "poke8" (func $poke8 (param i64 i32)))
  (import "kernel" "poke32" (func $poke32 (param i64 i32)))
  (import "kernel" "poke64" (func $poke64 (param i64 i64)))
  (import "kernel" "stop" (func $stop (param i32 i32)))
  (func (export "paint") (import "kernel" "paint") (param i32 i32 i32))
  (func (export "poison") (import "kernel" "poison") (param i32 i32))
  (func (export "place") (import "kernel" "place") (param i32))
  (func (export "place_of_access") (import "kernel" "place_of_access") (param i32 i32))
  (func (export "unset") (import "kernel" "unset") (param i32))
  (func (export "state") (import "kernel" "state") (param i32) (result i32))
  (export "stop" (func $stop))
  (memory 0)

  ;; The kernel sets the exported ones. The first three are device addresses.
  (global $args (export "$args") (mut i64) (i64.const 0))
  (global $stdin (export "$stdin") (mut i64) (i64.const 0))
  (global $slot (export "$slot") (mut i64) (i64.const 0))
  (global $args_len (export "$args_len") (mut i32) (i32.const 0))
  (global $stdin_len (export "$stdin_len") (mut i32) (i32.const 0))
  (global $output_room (export "$output_room") (mut i32) (i32.const 0))
  (global $max_output (export "$max_output") (mut i32) (i32.const 0))
  (global $max_heap (export "$max_heap") (mut i32) (i32.const 0))
  (global $written (export "$written") (mut i32) (i32.const 0))
  (global $stack_top (export "$stack_top") (mut i32) (i32.const 0))
  (global $end (export "$end") (mut i32) (i32.const 0))
  (global $capacity (export "$capacity") (mut i32) (i32.const 0))
  (global $max_pages (export "$max_pages") (mut i32) (i32.const 0))
  (global $calls (export "$calls") (mut i32) (i32.const 0))
  (global $calls_end (export "$calls_end") (mut i32) (i32.const 0))
  (global $place (export "$place") (mut i32) (i32.const 0))
  ;; Where the C library keeps the end and then the start of what standard output has buffered.
  (global $buffer (mut i32) (i32.const 0))
  ;; Nonzero if the current call of `fd_write` has already output the buffered bytes.
  (global $flushing (mut i32) (i32.const 0))
  (global $stdin_at (mut i32) (i32.const 0))
  ;; A bit for each standard stream that has been closed.
  (global $closed (mut i32) (i32.const 0))
  (global $clock (mut i64) (i64.const 0))

  (func $heap_start (export "heap_start") (result i32) (global.get $stack_top))
  (func $heap_end (export "heap_end") (result i32) (global.get $end))
  (func $heap_limit (export "heap_limit") (result i32) (global.get $max_heap))
  (func $memory.size (export "memory.size") (result i32)
    (i32.shr_u (i32.add (global.get $end) (i32.const 0xffff)) (i32.const 16)))

  (func $memory.grow (export "memory.grow") (param $pages i32) (result i32) (local $old i32) (local $new i32)
    (local.set $old (call $memory.size))
    (if (i32.eqz (local.get $pages)) (then (return (local.get $old))))
    (if (i64.gt_u (i64.add (i64.extend_i32_u (local.get $old)) (i64.extend_i32_u (local.get $pages)))
                  (i64.extend_i32_u (global.get $max_pages)))
      (then (return (i32.const -1))))
    (local.set $new (i32.shl (i32.add (local.get $old) (local.get $pages)) (i32.const 16)))
    (if (i32.gt_u (local.get $new) (global.get $capacity)) (then (call $stop (i32.const 5) (i32.const 0))))
    (global.set $end (local.get $new))
    (local.get $old))

  (func $within (param $at i32) (param $len i32)
    (if (i32.or (i32.gt_u (local.get $at) (global.get $end))
                (i32.gt_u (local.get $len) (i32.sub (global.get $end) (local.get $at))))
      (then (call $stop (i32.const 2)
        (select (local.get $at) (global.get $end) (i32.gt_u (local.get $at) (global.get $end)))))))

  (func $memory.copy (export "memory.copy") (param $to i32) (param $from i32) (param $len i32) (local $at i32)
    (call $within (local.get $from) (local.get $len))
    (call $within (local.get $to) (local.get $len))
    (if (i32.lt_u (i32.sub (local.get $to) (local.get $from)) (local.get $len)) (then
      (loop $down
        (local.set $len (i32.sub (local.get $len) (i32.const 1)))
        (i32.store8 (i32.add (local.get $to) (local.get $len)) (i32.load8_u (i32.add (local.get $from) (local.get $len))))
        (br_if $down (local.get $len)))
      (return)))
    (if (i32.eqz (i32.and (i32.or (local.get $to) (local.get $from)) (i32.const 3))) (then
      (loop $words (if (i32.ge_u (i32.sub (local.get $len) (local.get $at)) (i32.const 4)) (then
        (i32.store (i32.add (local.get $to) (local.get $at)) (i32.load (i32.add (local.get $from) (local.get $at))))
        (local.set $at (i32.add (local.get $at) (i32.const 4)))
        (br $words))))))
    (loop $bytes (if (i32.lt_u (local.get $at) (local.get $len)) (then
      (i32.store8 (i32.add (local.get $to) (local.get $at)) (i32.load8_u (i32.add (local.get $from) (local.get $at))))
      (local.set $at (i32.add (local.get $at) (i32.const 1)))
      (br $bytes)))))

  (func $memory.fill (export "memory.fill") (param $to i32) (param $byte i32) (param $len i32) (local $at i32)
    (call $within (local.get $to) (local.get $len))
    (local.set $byte (i32.mul (i32.and (local.get $byte) (i32.const 255)) (i32.const 0x01010101)))
    (if (i32.eqz (i32.and (local.get $to) (i32.const 3))) (then
      (loop $words (if (i32.ge_u (i32.sub (local.get $len) (local.get $at)) (i32.const 4)) (then
        (i32.store (i32.add (local.get $to) (local.get $at)) (local.get $byte))
        (local.set $at (i32.add (local.get $at) (i32.const 4)))
        (br $words))))))
    (loop $bytes (if (i32.lt_u (local.get $at) (local.get $len)) (then
      (i32.store8 (i32.add (local.get $to) (local.get $at)) (local.get $byte))
      (local.set $at (i32.add (local.get $at) (i32.const 1)))
      (br $bytes)))))

  ;; Copies bytes from the case's input into its memory.
  (func $fetch (param $to i32) (param $from i64) (param $len i32) (local $last i32)
    (local.set $last (i32.add (local.get $to) (local.get $len)))
    (if (i32.eqz (i32.and (i32.wrap_i64 (local.get $from)) (i32.const 7))) (then
      (loop $words (if (i32.ge_u (i32.sub (local.get $last) (local.get $to)) (i32.const 8)) (then
        (if (i32.and (local.get $to) (i32.const 3))
          (then (i64.store align=1 (local.get $to) (call $peek64 (local.get $from))))
          (else (i64.store align=4 (local.get $to) (call $peek64 (local.get $from)))))
        (local.set $to (i32.add (local.get $to) (i32.const 8)))
        (local.set $from (i64.add (local.get $from) (i64.const 8)))
        (br $words))))))
    (loop $bytes (if (i32.ne (local.get $to) (local.get $last)) (then
      (i32.store8 (local.get $to) (call $peek8 (local.get $from)))
      (local.set $to (i32.add (local.get $to) (i32.const 1)))
      (local.set $from (i64.add (local.get $from) (i64.const 1)))
      (br $bytes)))))

  ;; Adds a frame to the output, and stores as much of it as there is room for.
  (func $emit (param $fd i32) (param $from i32) (param $len i32) (local $at i32) (local $to i64) (local $last i32) (local $end i32)
    (if (i32.eqz (local.get $len)) (then (return)))
    (call $within (local.get $from) (local.get $len))
    (local.set $at (global.get $written))
    (local.set $end (i32.and (i32.add (i32.add (local.get $at) (local.get $len)) (i32.const 15)) (i32.const -8)))
    (if (i32.lt_u (local.get $at) (global.get $output_room)) (then
      (local.set $to (i64.add (global.get $slot) (i64.extend_i32_u (i32.add (local.get $at) (i32.const 16)))))
      (call $poke64 (local.get $to)
        (i64.or (i64.extend_i32_u (local.get $fd)) (i64.shl (i64.extend_i32_u (local.get $len)) (i64.const 32))))
      (local.set $to (i64.add (local.get $to) (i64.const 8)))
      (local.set $at (i32.sub (i32.sub (global.get $output_room) (local.get $at)) (i32.const 8)))
      (local.set $last (i32.add (local.get $from)
        (select (local.get $len) (local.get $at) (i32.lt_u (local.get $len) (local.get $at)))))
      (loop $words (if (i32.ge_u (i32.sub (local.get $last) (local.get $from)) (i32.const 8)) (then
        (call $poke64 (local.get $to) (if (result i64) (i32.and (local.get $from) (i32.const 3))
          (then (i64.load align=1 (local.get $from)))
          (else (i64.load align=4 (local.get $from)))))
        (local.set $from (i32.add (local.get $from) (i32.const 8)))
        (local.set $to (i64.add (local.get $to) (i64.const 8)))
        (br $words))))
      (loop $bytes (if (i32.ne (local.get $from) (local.get $last)) (then
        (call $poke8 (local.get $to) (i32.load8_u (local.get $from)))
        (local.set $from (i32.add (local.get $from) (i32.const 1)))
        (local.set $to (i64.add (local.get $to) (i64.const 1)))
        (br $bytes))))))
    (global.set $written (local.get $end))
    (if (i32.gt_u (global.get $written) (global.get $max_output)) (then (call $stop (i32.const 6) (i32.const 0)))))

  (func $output_buffer (export "output_buffer") (param $at i32) (global.set $buffer (local.get $at)))

  ;; Runs after the header of a stopped case is written, and adds a frame with its buffered output.
  ;; Every function may call it, so it can call none.
  (func $save_output (export "$save_output") (local $from i32) (local $len i32) (local $at i32) (local $end i32)
    (if (i32.or (global.get $flushing) (i32.eqz (global.get $buffer))) (then (return)))
    (local.set $from (i32.load offset=4 (global.get $buffer)))
    (local.set $len (i32.sub (i32.load (global.get $buffer)) (local.get $from)))
    (if (i32.or (i32.eqz (local.get $len)) (i32.gt_u (local.get $len) (global.get $max_output))) (then (return)))
    (local.set $at (i32.add (global.get $written) (i32.const 8)))
    (local.set $end (i32.add (local.get $at) (local.get $len)))
    (if (i32.lt_u (global.get $written) (global.get $output_room)) (then
      (call $poke64 (i64.add (global.get $slot) (i64.extend_i32_u (i32.add (local.get $at) (i32.const 8))))
        (i64.or (i64.const 1) (i64.shl (i64.extend_i32_u (local.get $len)) (i64.const 32))))
      (loop $bytes (if (i32.and (i32.lt_u (local.get $at) (local.get $end)) (i32.lt_u (local.get $at) (global.get $output_room))) (then
        (call $poke8 (i64.add (global.get $slot) (i64.extend_i32_u (i32.add (local.get $at) (i32.const 16))))
          (i32.load8_u (local.get $from)))
        (local.set $from (i32.add (local.get $from) (i32.const 1)))
        (local.set $at (i32.add (local.get $at) (i32.const 1)))
        (br $bytes))))))
    (call $poke32 (i64.add (global.get $slot) (i64.const 12)) (i32.and (i32.add (local.get $end) (i32.const 7)) (i32.const -8))))

  (func $is_closed (param $fd i32) (result i32)
    (i32.or (i32.gt_u (local.get $fd) (i32.const 2)) (i32.and (i32.shr_u (global.get $closed) (local.get $fd)) (i32.const 1))))

  ;; Errors are WASI's: 8 is a bad descriptor, and 70 one that can't seek.
  (func $fd_write (export "fd_write") (param $fd i32) (param $list i32) (param $count i32) (param $done i32) (result i32)
    (local $len i32) (local $sum i32)
    (if (i32.and (i32.or (i32.eqz (local.get $fd)) (call $is_closed (local.get $fd))) (i32.ne (local.get $fd) (i32.const 255)))
      (then (return (i32.const 8))))
    (loop $next (if (local.get $count) (then
      (call $emit (local.get $fd) (i32.load (local.get $list)) (local.tee $len (i32.load offset=4 (local.get $list))))
      (global.set $flushing (i32.eq (local.get $fd) (i32.const 1)))
      (local.set $sum (i32.add (local.get $sum) (local.get $len)))
      (local.set $list (i32.add (local.get $list) (i32.const 8)))
      (local.set $count (i32.sub (local.get $count) (i32.const 1)))
      (br $next))))
    (global.set $flushing (i32.const 0))
    (i32.store (local.get $done) (local.get $sum))
    (i32.const 0))

  (func $fd_read (export "fd_read") (param $fd i32) (param $list i32) (param $count i32) (param $done i32) (result i32)
    (local $len i32) (local $left i32) (local $first i32)
    (if (i32.or (local.get $fd) (call $is_closed (local.get $fd))) (then (return (i32.const 8))))
    (local.set $first (global.get $stdin_at))
    (loop $next (if (local.get $count) (then
      (local.set $len (i32.load offset=4 (local.get $list)))
      (local.set $left (i32.sub (global.get $stdin_len) (global.get $stdin_at)))
      (local.set $len (select (local.get $len) (local.get $left) (i32.lt_u (local.get $len) (local.get $left))))
      (call $fetch (i32.load (local.get $list))
        (i64.add (global.get $stdin) (i64.extend_i32_u (global.get $stdin_at))) (local.get $len))
      (global.set $stdin_at (i32.add (global.get $stdin_at) (local.get $len)))
      (local.set $list (i32.add (local.get $list) (i32.const 8)))
      (local.set $count (i32.sub (local.get $count) (i32.const 1)))
      (br $next))))
    (i32.store (local.get $done) (i32.sub (global.get $stdin_at) (local.get $first)))
    (i32.const 0))

  ;; Standard input is a file, and the others are pipes.
  (func $fd_seek (export "fd_seek") (param $fd i32) (param $to i64) (param $whence i32) (param $done i32) (result i32)
    (if (call $is_closed (local.get $fd)) (then (return (i32.const 8))))
    (if (local.get $fd) (then (return (i32.const 70))))
    (if (local.get $whence) (then
      (local.set $to (i64.add (local.get $to) (i64.extend_i32_u
        (select (global.get $stdin_at) (global.get $stdin_len) (i32.eq (local.get $whence) (i32.const 1))))))))
    (if (i64.gt_u (local.get $to) (i64.extend_i32_u (global.get $stdin_len))) (then (return (i32.const 28))))
    (global.set $stdin_at (i32.wrap_i64 (local.get $to)))
    (i64.store (local.get $done) (local.get $to))
    (i32.const 0))

  (func $fd_tell (export "fd_tell") (param $fd i32) (param $done i32) (result i32)
    (call $fd_seek (local.get $fd) (i64.const 0) (i32.const 1) (local.get $done)))

  (func $fd_close (export "fd_close") (param $fd i32) (result i32)
    (if (call $is_closed (local.get $fd)) (then (return (i32.const 8))))
    (global.set $closed (i32.or (global.get $closed) (i32.shl (i32.const 1) (local.get $fd))))
    (i32.const 0))

  ;; Every descriptor has all rights and an unknown file type, so none is taken for a terminal.
  (func $fd_fdstat_get (export "fd_fdstat_get") (param $fd i32) (param $to i32) (result i32)
    (if (i32.and (call $is_closed (local.get $fd)) (i32.ne (local.get $fd) (i32.const 3))) (then (return (i32.const 8))))
    (i64.store (local.get $to) (i64.const 0))
    (i64.store offset=8 (local.get $to) (i64.const -1))
    (i64.store offset=16 (local.get $to) (i64.const -1))
    (i32.const 0))

  ;; Standard input is a regular file (type 4) with its size, and the others have no known type.
  (func $fd_filestat_get (export "fd_filestat_get") (param $fd i32) (param $to i32) (result i32)
    (if (call $is_closed (local.get $fd)) (then (return (i32.const 8))))
    (call $memory.fill (local.get $to) (i32.const 0) (i32.const 64))
    (i64.store offset=8 (local.get $to) (i64.extend_i32_u (i32.add (local.get $fd) (i32.const 1))))
    (i64.store offset=24 (local.get $to) (i64.const 1))
    (if (i32.eqz (local.get $fd)) (then
      (i32.store8 offset=16 (local.get $to) (i32.const 4))
      (i64.store offset=32 (local.get $to) (i64.extend_i32_u (global.get $stdin_len)))))
    (i32.const 0))

  ;; There is a folder, ".", so that opening a file reaches `path_open`, which stops the case and
  ;; says why. Without one, the C library would fail quietly.
  (func $fd_prestat_get (export "fd_prestat_get") (param $fd i32) (param $to i32) (result i32)
    (if (i32.ne (local.get $fd) (i32.const 3)) (then (return (i32.const 8))))
    (i64.store align=4 (local.get $to) (i64.const 0x100000000))
    (i32.const 0))

  (func $fd_prestat_dir_name (export "fd_prestat_dir_name") (param i32) (param $to i32) (param i32) (result i32)
    (i32.store8 (local.get $to) (i32.const 0x2e))
    (i32.const 0))

  (func $args_sizes_get (export "args_sizes_get") (param $count i32) (param $size i32) (result i32) (local $at i32) (local $found i32)
    (loop $next (if (i32.lt_u (local.get $at) (global.get $args_len)) (then
      (local.set $found (i32.add (local.get $found)
        (i32.eqz (call $peek8 (i64.add (global.get $args) (i64.extend_i32_u (local.get $at)))))))
      (local.set $at (i32.add (local.get $at) (i32.const 1)))
      (br $next))))
    (i32.store (local.get $count) (i32.add (local.get $found) (i32.const 1)))
    (i32.store (local.get $size) (i32.add (local.get $at) (i32.const 8)))
    (i32.const 0))

  ;; The first argument is always "program".
  (func $args_get (export "args_get") (param $list i32) (param $to i32) (result i32) (local $at i32) (local $byte i32)
    (i32.store (local.get $list) (local.get $to))
    (i64.store align=1 (local.get $to) (i64.const 0x6d6172676f7270))
    (local.set $to (i32.add (local.get $to) (i32.const 8)))
    (loop $next (if (i32.lt_u (local.get $at) (global.get $args_len)) (then
      (if (i32.eqz (local.get $byte)) (then
        (i32.store (local.tee $list (i32.add (local.get $list) (i32.const 4))) (local.get $to))))
      (i32.store8 (local.get $to)
        (local.tee $byte (call $peek8 (i64.add (global.get $args) (i64.extend_i32_u (local.get $at))))))
      (local.set $to (i32.add (local.get $to) (i32.const 1)))
      (local.set $at (i32.add (local.get $at) (i32.const 1)))
      (br $next))))
    (i32.const 0))

  (func $environ_sizes_get (export "environ_sizes_get") (param $count i32) (param $size i32) (result i32)
    (i32.store (local.get $count) (i32.const 0))
    (i32.store (local.get $size) (i32.const 0))
    (i32.const 0))

  (func $environ_get (export "environ_get") (param i32 i32) (result i32) (i32.const 0))

  ;; Every run sees the same times: a millisecond passes with each call.
  (func $clock_time_get (export "clock_time_get") (param i32 i64) (param $to i32) (result i32)
    (global.set $clock (i64.add (global.get $clock) (i64.const 1000000)))
    (i64.store (local.get $to) (global.get $clock))
    (i32.const 0))

  (func $clock_res_get (export "clock_res_get") (param i32) (param $to i32) (result i32)
    (i64.store (local.get $to) (i64.const 1000000))
    (i32.const 0))

  ;; The nanoseconds until a subscription is due. Streams are always ready.
  (func $wait (param $at i32) (result i64) (local $time i64)
    (if (i32.load8_u offset=8 (local.get $at)) (then (return (i64.const 0))))
    (local.set $time (i64.load offset=24 (local.get $at)))
    (if (i32.eqz (i32.and (i32.load16_u offset=40 (local.get $at)) (i32.const 1))) (then (return (local.get $time))))
    (select (i64.sub (local.get $time) (global.get $clock)) (i64.const 0) (i64.gt_u (local.get $time) (global.get $clock))))

  ;; A sleep takes no time: it moves the clock on to the first subscription that is due.
  (func $poll_oneoff (export "poll_oneoff") (param $list i32) (param $to i32) (param $count i32) (param $done i32) (result i32)
    (local $at i32) (local $left i32) (local $wait i64) (local $shortest i64) (local $events i32)
    (if (i32.eqz (local.get $count)) (then (return (i32.const 28))))
    (local.set $shortest (i64.const -1))
    (local.set $at (local.get $list))
    (local.set $left (local.get $count))
    (loop $next
      (local.set $wait (call $wait (local.get $at)))
      (local.set $shortest (select (local.get $wait) (local.get $shortest) (i64.lt_u (local.get $wait) (local.get $shortest))))
      (local.set $at (i32.add (local.get $at) (i32.const 48)))
      (br_if $next (local.tee $left (i32.sub (local.get $left) (i32.const 1)))))
    (loop $next
      (if (i64.eq (call $wait (local.get $list)) (local.get $shortest)) (then
        (call $memory.fill (local.get $to) (i32.const 0) (i32.const 32))
        (i64.store (local.get $to) (i64.load (local.get $list)))
        (i32.store8 offset=10 (local.get $to) (i32.load8_u offset=8 (local.get $list)))
        (local.set $to (i32.add (local.get $to) (i32.const 32)))
        (local.set $events (i32.add (local.get $events) (i32.const 1)))))
      (local.set $list (i32.add (local.get $list) (i32.const 48)))
      (br_if $next (local.tee $count (i32.sub (local.get $count) (i32.const 1)))))
    (global.set $clock (i64.add (global.get $clock) (local.get $shortest)))
    (i32.store (local.get $done) (local.get $events))
    (i32.const 0))

  (func $sched_yield (export "sched_yield") (result i32) (i32.const 0))

  (func $proc_exit (export "proc_exit") (param $code i32) (call $stop (i32.const 1) (local.get $code))))
