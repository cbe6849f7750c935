
declare void @warpguard.stop(i32, i32) cold noreturn nounwind "wasm-import-module"="warpguard" "wasm-import-name"="stop"
declare void @warpguard.paint(ptr, i32, i32) nounwind "wasm-import-module"="warpguard" "wasm-import-name"="paint"
declare void @warpguard.poison(ptr, i32) nounwind "wasm-import-module"="warpguard" "wasm-import-name"="poison"
declare void @warpguard.place(i32) nounwind "wasm-import-module"="warpguard" "wasm-import-name"="place"
declare void @warpguard.place_of_use(i32) nounwind "wasm-import-module"="warpguard" "wasm-import-name"="place_of_use"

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
