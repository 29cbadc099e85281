from django.urls import path

from . import views

urlpatterns = [
    path("posts/", views.publish),
    path("posts/<int:post_id>/", views.page),
    path("posts/<int:post_id>/title", views.row),
    path("posts/<int:post_id>/byline", views.join),
    path("posts/<int:post_id>/comments", views.fragment),
    path("posts/<int:post_id>/count", views.count),
    path("posts/<int:post_id>/retitle", views.retitle),
    path("posts/<int:post_id>/comment", views.comment),
    path("authors/<int:author_id>/titles", views.titles),
]
