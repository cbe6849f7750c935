
declare void @warpguard.stop(i32, i32) cold noreturn nounwind "wasm-import-module"="warpguard" "wasm-import-name"="stop"
declare void @warpguard.paint(ptr, i32, i32) nounwind "wasm-import-module"="warpguard" "wasm-import-name"="paint"
declare void @warpguard.poison(ptr, i32) nounwind "wasm-import-module"="warpguard" "wasm-import-name"="poison"
declare void @warpguard.place(i32) nounwind "wasm-import-module"="warpguard" "wasm-import-name"="place"
declare void @warpguard.place_of_access(i32, i32) nounwind "wasm-import-module"="warpguard" "wasm-import-name"="place_of_access"
declare void @warpguard_copy_state(ptr, ptr, i32) nounwind

; A branch in the caller's text would rename the blocks that its `phi` instructions name.
define internal void @warpguard.require_set(i1 %is_set, i32 %place) alwaysinline nounwind {
  br i1 %is_set, label %set, label %unset
unset:
  call void @warpguard.place(i32 %place)
  call void @warpguard.stop(i32 FAILED_CHECK, i32 UNSET_VARIABLE)
  unreachable
set:
  ret void
}

; The ranges of a `memcpy` may be the same, as when a struct is assigned to itself.
define internal void @warpguard.require_apart(ptr %to, ptr %from, i32 %size) alwaysinline nounwind {
  %to.address = ptrtoint ptr %to to i32
  %from.address = ptrtoint ptr %from to i32
  %forward = sub i32 %to.address, %from.address
  %backward = sub i32 0, %forward
  %is_forward = icmp sgt i32 %forward, 0
  %distance = select i1 %is_forward, i32 %forward, i32 %backward
  %is_near = icmp ult i32 %distance, %size
  %is_other = icmp ne i32 %distance, 0
  %overlaps = and i1 %is_near, %is_other
  br i1 %overlaps, label %overlapping, label %apart
overlapping:
  call void @warpguard.stop(i32 FAILED_CHECK, i32 OVERLAPPING_COPY)
  unreachable
apart:
  ret void
}

; What a function returns for `%result`, if its variables lie in `%size` bytes from `%start`.
define internal ptr @warpguard.unless_dangling(ptr %result, ptr %start, i32 %size) alwaysinline nounwind {
  %result.address = ptrtoint ptr %result to i32
  %start.address = ptrtoint ptr %start to i32
  %offset = sub i32 %result.address, %start.address
  %dangles = icmp ult i32 %offset, %size
  %returned = select i1 %dangles, ptr inttoptr (i32 DANGLING to ptr), ptr %result
  ret ptr %returned
}
