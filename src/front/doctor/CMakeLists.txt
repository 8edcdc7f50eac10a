moorage_layer(doctor DEPENDS moorage_discover moorage_launch moorage_plan moorage_view)
target_compile_definitions(moorage_doctor PRIVATE
  MOORAGE_SELF_CONTAINED=$<IF:$<BOOL:${MOORAGE_SELF_CONTAINED}>,true,false>)
